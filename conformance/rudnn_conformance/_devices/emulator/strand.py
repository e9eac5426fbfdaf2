"""Threads as NumPy lanes. A warp group is 128 of them, and a strand is those of a group that are at one statement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rudnn_conformance._devices.emulator.ordering import Access, Warps
from rudnn_conformance._devices.emulator.ptx import Statement

if TYPE_CHECKING:
    from rudnn_conformance._devices.emulator.program import Program

LANES = 128
THREAD = np.arange(LANES)
LANE = THREAD % 32  # within its warp
FIRST_OF_WARP = THREAD - LANE


@dataclass
class WarpGroup:
    number: int
    alive: np.ndarray
    registers: dict[str, Any]  # arrays, or the results of products that are still to come
    local: np.ndarray  # each thread's own memory

    def __post_init__(self) -> None:
        self.size = int(np.count_nonzero(self.alive))
        self.warp_of = 4 * self.number + THREAD // 32

    @classmethod
    def of(cls, program: "Program", number: int) -> "WarpGroup":
        launch, threads, index, thread = program.launch, program.threads, program.index, THREAD + number * LANES
        special: dict[str, Any] = {"%laneid": LANE, "%warpid": thread // 32}
        sizes = {"tid": (thread, 0, 0), "ntid": (threads, 1, 1), "ctaid": index, "nctaid": launch.grid}
        sizes |= {"clusterid": index, "nclusterid": launch.grid}
        for name, values in sizes.items():
            special |= {f"%{name}.{axis}": value for axis, value in zip("xyz", values, strict=True)}
        registers = {name: np.full(LANES, value, np.uint32) for name, value in special.items()}
        local = np.full((LANES, launch.entry.local_bytes), 0xFF, np.uint8)
        for name, slot in launch.entry.local_names.items():
            if name in launch.parameters:
                local[:, slot] = np.frombuffer(launch.parameters[name], np.uint8)
        return cls(number, thread < threads, registers | launch.symbols, local)


class Strand:
    __slots__ = ("_warps", "active", "counter", "group", "lanes", "program", "registers", "waiting", "whole")

    def __init__(self, program: "Program", group: WarpGroup, active: np.ndarray, counter: int = 0) -> None:
        self.program, self.group, self.registers = program, group, group.registers
        self.active, self.counter = active, counter
        self.lanes = active.nonzero()[0]
        self.whole = len(self.lanes) == group.size  # so a result needs no merging with the other lanes' values
        self.waiting: Wait | None = None
        self._warps: Warps = ()

    @property
    def warps(self) -> Warps:
        """Numbered within the program."""
        if not self._warps:
            self._warps = tuple(sorted(set(self.group.warp_of.take(self.lanes).tolist())))
        return self._warps

    def part(self, active: np.ndarray) -> "Strand":
        return Strand(self.program, self.group, active, self.counter)

    def access(self, statement: Statement, lanes: np.ndarray | None = None, *, atomic: bool = False) -> Access:
        """With one address for each of `lanes`, or else for each active lane."""
        warp_of = self.group.warp_of.take(self.lanes if lanes is None else lanes)
        return Access(statement, self.warps, warp_of, atomic=atomic)

    def has_whole_warps(self) -> bool:
        if self.whole:
            return True
        missing = (self.group.alive & ~self.active).reshape(4, 32).any(1)
        return not (missing & self.active.reshape(4, 32).any(1)).any()


@dataclass
class Wait:
    """The strand goes on to the next statement once `is_over`, and other warp groups get a turn."""

    what: str
    is_over: Callable[[], bool]


@dataclass
class Rejoin:
    """The statement is to be tried again when more lanes of the group have reached it."""

    what: str


@dataclass
class Fork:
    """The strand's parts go different ways."""

    parts: list[tuple[Strand, "Outcome"]]


class Exit:
    pass


Outcome = int | Wait | Rejoin | Fork | Exit | None  # an integer is where to jump; None goes on
Step = Callable[[Strand], Outcome]
