"""Barriers, mbarriers and queues of asynchronous work. Such work counts as done only once something waits for it."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rudnn_conformance._devices.emulator.errors import KernelFaultError
from rudnn_conformance._devices.emulator.ordering import Ordering, Warps


@dataclass
class Round:
    """One use of a numbered barrier."""

    clock: np.ndarray
    arrived: int = 0
    complete: bool = False


@dataclass
class InFlight:
    """A copy that reports to an mbarrier."""

    agent: int
    tick: int
    size: int = 0  # the bytes that it reports
    arrivals: int = 0  # or the arrivals that it makes


class MBarrier:
    def __init__(self, count: int, ordering: Ordering) -> None:
        self._count, self._ordering = count, ordering
        self.missing, self.bytes_missing, self.phase = count, 0, 0
        self.in_flight: deque[InFlight] = deque()
        self._gathered, self._released = ordering.nothing(), ordering.nothing()

    def arrive(self, warps: Warps, count: int, expected_bytes: int = 0) -> None:
        while not self.missing and self.in_flight:  # this arrival belongs to the next phase
            self._land()
        if count > self.missing:
            raise KernelFaultError("deadlock", f"an mbarrier gets {count} arrivals while it expects {self.missing}")
        self._ordering.release(warps, self._gathered)
        self.bytes_missing += expected_bytes
        self.missing -= count
        self._try_to_complete()

    def has_passed(self, parity: int, warps: Warps) -> bool:
        while self.phase == parity and self.in_flight:
            self._land()
        if self.phase != parity:
            self._ordering.acquire(warps, self._released)
        return self.phase != parity

    def _land(self) -> None:
        copy = self.in_flight.popleft()
        self._gathered[copy.agent] = max(self._gathered[copy.agent], copy.tick)
        self.bytes_missing -= copy.size
        self.missing -= copy.arrivals
        self._try_to_complete()

    def _try_to_complete(self) -> None:
        if self.missing == self.bytes_missing == 0:
            self.missing, self.phase, self._released = self._count, self.phase ^ 1, self._gathered.copy()


@dataclass
class Queue:
    """Work that is committed in groups, and waited for by the number of groups that may remain."""

    commits: list[int] = field(default_factory=list)  # the tick of each
    effects: deque[tuple[int, Callable[[], None]]] = field(default_factory=deque)  # (its group, what it then does)

    def add(self, effect: Callable[[], None]) -> None:
        self.effects.append((len(self.commits), effect))

    def done_by(self, remaining: int) -> int:
        """The tick up to which work is done, once at most this many groups remain."""
        return self.commits[-1 - remaining] if remaining < len(self.commits) else 0

    def take_effect(self, remaining: int) -> None:
        while self.effects and self.effects[0][0] < len(self.commits) - remaining:
            self.effects.popleft()[1]()


class Synchronisers:
    def __init__(self, ordering: Ordering) -> None:
        self.rounds: defaultdict[int, Round] = defaultdict(lambda: Round(ordering.nothing()))  # by barrier
        self.mbarriers: dict[int, MBarrier] = {}  # by address
        self.queues: defaultdict[int, Queue] = defaultdict(Queue)  # by agent

    def finish(self) -> None:
        for queue in self.queues.values():
            queue.take_effect(-1)
