"""Transfers between ranks, at the worst timing that torch.distributed allows.

What a transfer writes holds NaN until it is waited for, and what it reads must not change before then. A send ends only
once its receive has begun. As under NCCL, messages match by their order and tags mean nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rudnn_conformance._devices.poison import poison_of
from rudnn_conformance._judging.placed import same_bits
from rudnn_conformance._operations.attention.ring.turns import Turns

Tensors = Sequence[Tensor]


class ExchangeError(RuntimeError):
    """A misuse of torch.distributed that would hang, or corrupt data, between real processes."""


class Transfer(dist.Work):
    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish = [finish]

    def wait(self, *_: Any, **__: Any) -> bool:
        while self._finish:
            self._finish.pop()()
        return True

    is_completed = wait


class Transfers:
    """All that one group's ranks have begun."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self._sent: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)  # by (from, to)
        self._receives: Counter[tuple[int, int]] = Counter()
        self._collectives: list[list[tuple[str, Tensors]]] = [[] for _ in range(turns.ranks)]
        self._unfinished: list[Callable[[], None]] = []  # each checks that a transfer's source is unchanged

    def send(self, tensor: Tensor, peer: int) -> Transfer:
        route, tensor = self._route(self.turns.rank, peer), _in_memory_order(tensor)
        self._sent[route].append(tensor.clone())
        number = len(self._sent[route])
        return self._begin(f"rank {peer} to receive", [tensor], [], lambda: self._receives[route] >= number, list)

    def receive(self, tensor: Tensor, peer: int) -> Transfer:
        route = self._route(peer, self.turns.rank)
        number, sent = self._receives[route], self._sent[route]
        self._receives[route] += 1
        target = [_in_memory_order(tensor)]
        return self._begin(f"rank {peer} to send", [], target, lambda: len(sent) > number, lambda: [sent[number]])

    def collective(
        self, name: str, sources: Tensors, targets: Tensors, combine: Callable[[list[Tensors]], Tensors]
    ) -> Transfer:
        """`combine` gives the values of this rank's `targets` from each rank's `sources`."""
        begun = self._collectives[self.turns.rank]
        number = len(begun)
        begun.append((name, [source.detach().clone() for source in sources]))

        def ready() -> bool:
            return all(len(theirs) > number for theirs in self._collectives)

        def values() -> Tensors:
            names, given = zip(*(theirs[number] for theirs in self._collectives), strict=True)
            if len(set(names)) > 1:
                raise ExchangeError(f"the ranks are in different collectives: {', '.join(names)}")
            return combine(list(given))

        return self._begin(f"the others to join {name}", sources, targets, ready, values)

    def require_settled(self) -> None:
        """Call it once all ranks have returned."""
        for require_unchanged in self._unfinished:
            require_unchanged()
        for (source, target), sent in self._sent.items():
            if len(sent) != (received := self._receives[source, target]):
                raise ExchangeError(
                    f"rank {source} sent {len(sent)} messages to rank {target}, which expected {received}"
                )

    def _route(self, source: int, target: int) -> tuple[int, int]:
        if not 0 <= min(source, target) <= max(source, target) < self.turns.ranks:
            raise ExchangeError(f"a group of {self.turns.ranks} has no way from rank {source} to rank {target}")
        return source, target

    def _begin(
        self, what: str, sources: Tensors, targets: Tensors, ready: Callable[[], bool], values: Callable[[], Tensors]
    ) -> Transfer:
        rank = self.turns.rank
        for target in targets:
            target.data.fill_(poison_of(target.dtype))  # through .data, which autograd does not follow
        before = [source.detach().clone() for source in sources]

        def require_unchanged() -> None:
            if not all(map(same_bits, sources, before)):
                raise ExchangeError(f"rank {rank} changed a tensor that it was sending, before it had waited for that")

        def finish() -> None:
            self.turns.wait_until(ready, what)
            self._unfinished.remove(require_unchanged)
            require_unchanged()
            for target, value in zip(targets, values(), strict=True):
                if (value.numel(), value.dtype) != (target.numel(), target.dtype):
                    raise ExchangeError(f"rank {rank} expected {_spelt(target)}, but was sent {_spelt(value)}")
                target.data.copy_(value.reshape(target.shape))

        self._unfinished.append(require_unchanged)
        return Transfer(finish)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A message is a run of bytes."""
    ordered = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not ordered.is_contiguous():
        raise ExchangeError(
            f"a message's tensor must have no gaps, got shape {[*tensor.shape]}, strides {tensor.stride()}"
        )
    return ordered.view(-1)


def _spelt(tensor: Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"
