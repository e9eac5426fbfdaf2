"""A torch.distributed process group whose ranks are threads, so that one process and one device can check a ring."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from rudnn import runtime
from rudnn_conformance._judging.verdict import NotRunError
from rudnn_conformance._operations.attention.ring.transfers import ExchangeError, Tensors, Transfer, Transfers
from rudnn_conformance._operations.attention.ring.turns import Turns

_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "MAX": torch.amax,
    "MIN": torch.amin,
}


class LocalGroup(dist.ProcessGroup):
    """A group that needs no other process. Its members have these ranks in the default group."""

    def __init__(self, members: range) -> None:
        super().__init__(0, len(members))  # type: ignore[call-arg]
        self.members = members

    def _get_backend(self, device: Any) -> Any:
        return None  # so torch starts a batch of messages one by one

    def register(self, known: bool = True) -> None:
        """torch.distributed's functions look a group up in its tables."""
        entries = {
            "pg_group_ranks": {member: rank for rank, member in enumerate(self.members)},
            "pg_map": ("threads", None),
            "pg_backend_config": "cpu:threads,cuda:threads",
        }
        for name, entry in entries.items():
            table = getattr(dist.distributed_c10d._world, name)
            if known:
                table[self] = entry
            else:
                del table[self]


class ThreadGroup(LocalGroup):
    """All threads share this one object, which answers for the rank whose turn it is.

    A `subgroup` has the odd ranks of a default group that is twice its size. Otherwise it is the default group.
    """

    def __init__(self, ranks: int, subgroup: bool = False) -> None:
        super().__init__(range(1, 2 * ranks, 2) if subgroup else range(ranks))
        self._turns = Turns(ranks)
        self._transfers = Transfers(self._turns)
        self._surrounding = _Surrounding(self) if subgroup else None

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        """What `work` returns on each rank."""
        with self._installed():
            results = self._turns.run(work)
        self._transfers.require_settled()
        return results

    @contextmanager
    def _installed(self) -> Iterator[None]:
        groups = [self, self._surrounding] if self._surrounding else [self]
        for group in groups:
            group.register()
        try:
            with runtime.patched([(dist.distributed_c10d._world, "_default_pg", groups[-1])]):
                yield
        finally:
            for group in groups:
                group.register(known=False)

    def rank(self) -> int:
        return self._turns.rank

    def send(self, tensors: Tensors, peer: int, tag: int) -> Transfer:
        return self._transfers.send(tensors[0], peer)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Transfer:
        return self._transfers.receive(tensors[0], peer)

    def barrier(self, opts: Any = None) -> Transfer:
        return self._transfers.collective("barrier", [], [], lambda given: [])

    def broadcast(self, tensors: Tensors, opts: Any) -> Transfer:  # type: ignore[override]
        root = opts.rootRank
        if root == self.rank():
            return self._transfers.collective(f"broadcast from {root}", tensors, [], lambda given: [])
        return self._transfers.collective(f"broadcast from {root}", [], tensors, lambda given: given[root])

    def allreduce(self, tensors: Tensors, opts: Any) -> Transfer:  # type: ignore[override]
        return self._reducing("all_reduce", tensors, tensors, 0, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Transfer:  # type: ignore[override]
        return self._reducing("reduce_scatter", inputs[0], outputs, self.rank(), opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Transfer:  # type: ignore[override]
        return self._transfers.collective("all_gather", inputs, outputs[0], lambda given: [one[0] for one in given])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Transfer:
        rank = self.rank()
        return self._transfers.collective("all_to_all", inputs, outputs, lambda given: [one[rank] for one in given])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Transfer:
        return self.allgather([self._shares(output)], [_contiguous(input)])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Transfer:
        return self.reduce_scatter([_contiguous(output)], [self._shares(input)], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Transfer:
        return self.alltoall(self._shares(output, output_sizes), self._shares(input, input_sizes))

    # Their names in torch 2.11.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single  # type: ignore[assignment]

    def _lacking(self, *_: Any, **__: Any) -> NoReturn:
        raise NotRunError(
            "ranks that are threads have no functional or coalesced collectives, reduce, gather or scatter"
        )

    reduce = gather = scatter = recv_anysource = allreduce_coalesced = _start_coalescing = _lacking
    group_name = property(_lacking)

    def _shares(self, tensor: Tensor, sizes: list[int] | None = None) -> Tensors:
        whole = _contiguous(tensor).detach()
        return whole.split(sizes) if sizes else whole.view(self.size(), whole.numel() // self.size()).unbind()

    def _reducing(self, name: str, inputs: Tensors, outputs: Tensors, index: int, opts: Any) -> Transfer:
        kind = next((kind for kind in _REDUCTIONS if opts.reduceOp == getattr(dist.ReduceOp, kind)), None)
        if kind is None:
            raise NotRunError(f"ranks that are threads reduce only by {', '.join(_REDUCTIONS)}")

        def reduced(given: list[Tensors]) -> Tensors:
            return [_REDUCTIONS[kind](torch.stack([one[index] for one in given]), 0).to(outputs[0].dtype)]

        return self._transfers.collective(f"{name} by {kind}", inputs, outputs, reduced)


class _Surrounding(LocalGroup):
    """The default group around a subgroup. Its other ranks are busy with something else."""

    def __init__(self, inner: ThreadGroup) -> None:
        super().__init__(range(2 * inner.size()))
        self._members, self._turns = inner.members, inner._turns

    def rank(self) -> int:
        return self._members[self._turns.rank]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ExchangeError("the function communicates over the default group, and not the group that it was given")

    send = recv = barrier = broadcast = allreduce = reduce_scatter = allgather = alltoall = _refuse
    all_gather_single = reduce_scatter_single = all_to_all_single = _refuse
    _allgather_base = _reduce_scatter_base = alltoall_base = _refuse


def _contiguous(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise ExchangeError(f"a collective's tensor must be contiguous, got strides {tensor.stride()}")
    return tensor
