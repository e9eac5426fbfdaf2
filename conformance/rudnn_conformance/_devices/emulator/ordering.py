"""Which accesses to shared memory are known to come before which, as vector clocks.

An agent is whatever makes accesses in an order of its own: a warp, or a queue of asynchronous work. Each access takes
the next tick of one counter. `known[warp, agent]` is the last tick of that agent which the warp has synchronised with.
So a race is found whether or not the order that the emulator took happens to expose it.
"""

from dataclasses import dataclass

import numpy as np

from rudnn_conformance._devices.emulator.errors import NotEmulatedError
from rudnn_conformance._devices.emulator.ptx import Statement

Warps = tuple[int, ...]

_MOST_AGENTS = 256
_ALWAYS = np.iinfo(np.int32).max


@dataclass(slots=True)
class Access:
    """Who touches shared memory in one instruction."""

    statement: Statement
    warps: Warps
    warp_of: np.ndarray | None  # for each address; None if all of the warps touch all of them
    agent: int | np.ndarray | None = None  # the queue that does the work; None if the warps do it at once
    atomic: bool = False

    @property
    def is_asynchronous(self) -> bool:
        return self.agent is not None


class Ordering:
    def __init__(self, warps: int) -> None:
        self.warps = warps
        self.known = np.zeros((warps, _MOST_AGENTS), np.int32)
        np.fill_diagonal(self.known, _ALWAYS)
        self._accesses: list[Access] = []
        self.fenced_at = np.zeros(_MOST_AGENTS, np.int32)  # each warp's last fence.proxy.async
        # Agents that read come first: warps, then each warp group's products and each warp's bulk stores.
        self.first_product_queue = warps
        self.first_store_queue = self.first_product_queue + -(-warps // 4)
        self.first_copy_queue = self.first_store_queue + warps
        self._barrier_queues: dict[int, int] = {}
        self._known_to_all: dict[Warps, np.ndarray] = {}

    @property
    def now(self) -> int:
        return len(self._accesses)

    def tick(self, access: Access) -> int:
        self._accesses.append(access)
        return self.now

    def access_at(self, tick: int) -> Access:
        return self._accesses[tick - 1]

    def queue_of_barrier(self, address: int) -> int:
        """The agent behind the bulk copies that report to this mbarrier."""
        agent = self._barrier_queues.setdefault(address, self.first_copy_queue + self.warps + len(self._barrier_queues))
        if agent >= _MOST_AGENTS:
            raise NotEmulatedError(f"a program with {len(self._barrier_queues)} mbarriers")
        return agent

    def nothing(self) -> np.ndarray:
        return np.zeros(_MOST_AGENTS, np.int32)

    def release(self, warps: Warps, into: np.ndarray) -> None:
        """Add to a barrier's clock all that these warps have done or know of."""
        clock = self.known[list(warps)].max(0)
        clock[list(warps)] = self.now
        np.maximum(into, clock, out=into)

    def acquire(self, warps: Warps, clock: np.ndarray) -> None:
        self.known[list(warps)] = np.maximum(self.known[list(warps)], clock)
        self._known_to_all.clear()

    def learn(self, warp: int, agent: int, tick: int) -> None:
        """The warp has waited for a queue's work up to this tick."""
        self.known[warp, agent] = max(self.known[warp, agent], tick)
        self._known_to_all.clear()

    def known_to_all(self, warps: Warps) -> np.ndarray:
        if warps not in self._known_to_all:
            self._known_to_all[warps] = self.known[list(warps)].min(0)
        return self._known_to_all[warps]
