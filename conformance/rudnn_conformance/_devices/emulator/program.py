"""One program of a grid: its warp groups take turns, in a seeded order, whenever one of them has to wait."""

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rudnn.runtime import RaceError, Work
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError, unforeseen
from rudnn_conformance._devices.emulator.global_memory import GlobalMemory
from rudnn_conformance._devices.emulator.ordering import Ordering
from rudnn_conformance._devices.emulator.ptx import Entry
from rudnn_conformance._devices.emulator.shared_memory import SharedMemory
from rudnn_conformance._devices.emulator.strand import LANES, Exit, Fork, Outcome, Rejoin, Step, Strand, WarpGroup
from rudnn_conformance._devices.emulator.synchronisers import Synchronisers


@dataclass
class Launch:
    """What the programs of a grid share."""

    entry: Entry
    steps: list[Step]  # one for each statement
    shared_bytes: int
    grid: tuple[int, ...]
    memory: GlobalMemory
    work: Work
    order: random.Random
    parameters: dict[str, bytes] = field(default_factory=dict)
    symbols: dict[str, np.ndarray] = field(default_factory=dict)  # the addresses of descriptors and constant arrays


class Program:
    def __init__(self, launch: Launch, index: tuple[int, ...]) -> None:
        self.launch, self.index, self.memory = launch, index, launch.memory
        self.threads = launch.entry.threads  # that have not ended
        self.ordering = Ordering(self.threads // 32)
        self.shared = SharedMemory(launch.shared_bytes, self.ordering)
        self.synchronisers = Synchronisers(self.ordering)
        self.put_off_products: list[Any] = []
        self.polls = 0  # how often in a row global memory was polled and found unchanged
        self.last_polled = b""
        groups = [WarpGroup.of(self, number) for number in range(-(-self.threads // LANES))]
        self._strands = [Strand(self, group, group.alive, launch.entry.start) for group in groups]
        self._rejoining: dict[Strand, Rejoin] = {}

    def run(self) -> None:
        try:
            while self._strands:
                strand, others = self._next()
                self._settle(strand, self._advance(strand, others))
            self.synchronisers.finish()
        except RaceError as race:  # of a bulk store that nothing waited for
            raise KernelFaultError("race", str(race)) from race
        except KernelFaultError as fault:
            fault.program = self.index
            raise

    def _next(self) -> tuple[Strand, set[int]]:
        """The strand to run, and where the others of its group stand, so that it can stop there and join them."""
        for strand in self._strands:
            if strand.waiting and strand.waiting.is_over():
                strand.waiting = None
        free = [strand for strand in self._strands if not strand.waiting]
        ready = [strand for strand in free if strand not in self._rejoining]
        if not ready:
            raise self._deadlock()
        group = self.launch.order.choice(ready).group
        strand = min((one for one in ready if one.group is group), key=lambda one: one.counter)
        siblings = [one for one in free if one.group is group]
        together = [one for one in siblings if one.counter == strand.counter]
        if len(together) > 1:
            strand = strand.part(np.logical_or.reduce([one.active for one in together]))
            self._strands = [one for one in self._strands if one not in together] + [strand]
            self._rejoining = {one: why for one, why in self._rejoining.items() if one not in together}
        return strand, {one.counter for one in siblings} - {strand.counter}

    def _advance(self, strand: Strand, stops: set[int]) -> Outcome:
        steps, counter = self.launch.steps, strand.counter
        try:
            while (outcome := steps[counter](strand)) is None and counter + 1 not in stops:
                counter += 1
        except KernelFaultError as fault:
            fault.statement = fault.statement or self.launch.entry.statements[counter]
            raise
        except RaceError as race:
            raise KernelFaultError("race", str(race), self.launch.entry.statements[counter]) from race
        except NotEmulatedError:
            raise
        except Exception as error:
            raise unforeseen(f"this use of `{self.launch.entry.statements[counter].opcode}`", error) from error
        strand.counter = counter
        return outcome

    def _settle(self, strand: Strand, outcome: Outcome) -> None:
        if isinstance(outcome, int):
            strand.counter = outcome
        elif isinstance(outcome, Rejoin):
            self._rejoining[strand] = outcome
        elif isinstance(outcome, Fork):
            self._strands.remove(strand)
            for part, its_outcome in outcome.parts:
                part.counter = strand.counter
                self._strands.append(part)
                self._settle(part, its_outcome)
        elif isinstance(outcome, Exit):
            self._strands.remove(strand)
            self._rejoining.clear()  # they may have been waiting for these lanes
            strand.group.alive = strand.group.alive & ~strand.active
            self.threads -= len(strand.lanes)
        else:
            strand.counter, strand.waiting = strand.counter + 1, outcome

    def _deadlock(self) -> KernelFaultError:
        statements, waits = self.launch.entry.statements, []
        for strand in self._strands:
            reason = strand.waiting or self._rejoining[strand]
            waits.append((reason.what, statements[strand.counter - bool(strand.waiting)], strand.warps))
        # Idle warps sit at a plain barrier, so an mbarrier says more about the cause.
        waits.sort(key=lambda wait: ("mbarrier" not in wait[0], wait[2]))
        told = [
            f"{'warps' if len(warps) > 1 else 'warp'} {', '.join(map(str, warps))} for {what} at {statement.place}"
            for what, statement, warps in waits
        ]
        return KernelFaultError("deadlock", f"deadlock: every warp waits: {'; '.join(told)}", waits[0][1])
