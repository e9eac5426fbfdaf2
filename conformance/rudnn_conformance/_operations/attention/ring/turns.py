"""Ranks as threads that take turns. One runs at a time, so a run repeats exactly and a deadlock shows at once."""

import contextvars
import threading
from collections.abc import Callable
from typing import Any

import torch

from rudnn_conformance._devices.conditions import tensor_defaults


class DeadlockError(RuntimeError):
    """Every rank that has not finished waits for another."""


class Turns:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.rank = 0  # whose turn it is
        self._turns = [threading.Semaphore(0) for _ in range(ranks)]
        self._turn_over = threading.Semaphore(0)
        self._waiting: dict[int, tuple[Callable[[], bool], str]] = {}
        self._deadlock = ""

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        """What `work` returns for each rank. If it raises on any, the earliest error is raised here."""
        results: list[Any] = [None] * self.ranks
        errors: list[BaseException] = []
        tracks_gradients, usual = torch.is_grad_enabled(), torch.empty(0)

        def as_rank(rank: int) -> None:
            self._turns[rank].acquire()
            try:
                # On a GPU, all backward passes would share one thread of autograd's, and the first to wait stop it.
                with torch.autograd.set_multithreading_enabled(False), torch.set_grad_enabled(tracks_gradients):  # noqa: SIM117
                    with tensor_defaults(usual.device, usual.dtype):
                        results[rank] = work(rank)
            except BaseException as error:
                errors.append(error)
            finally:
                self._turn_over.release()

        for rank in range(self.ranks):
            self._waiting[rank] = (lambda: True), "its start"
            threading.Thread(target=contextvars.copy_context().run, args=(as_rank, rank), daemon=True).start()
        self._give_turns()
        if errors or self._deadlock:  # a function may have caught the deadlock's error
            raise errors[0] if errors else DeadlockError(self._deadlock)
        return results

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        if not ready() and not self._deadlock:
            rank = self.rank
            self._waiting[rank] = ready, what
            self._turn_over.release()
            self._turns[rank].acquire()
        if self._deadlock:
            raise DeadlockError(self._deadlock)

    def _give_turns(self) -> None:
        while self._waiting:
            ready = [rank for rank, (is_ready, _) in self._waiting.items() if is_ready()]
            if not ready and not self._deadlock:
                waits = (f"rank {rank} waits for {what}" for rank, (_, what) in sorted(self._waiting.items()))
                self._deadlock = f"the ranks would hang: {'; '.join(waits)}"
            self.rank = (ready or list(self._waiting))[0]
            del self._waiting[self.rank]
            self._turns[self.rank].release()
            self._turn_over.acquire()
