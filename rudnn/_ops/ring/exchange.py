"""What the ranks of a ring say to each other."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TAGS = {"k": 0, "v": 1, "dk": 2, "dv": 3}
_agreements = itertools.count(1)


@contextlib.contextmanager
def agreeing(group: dist.ProcessGroup) -> Iterator[dict[str, Any]]:
    """Check arguments in this block, and note facts in what it yields. At its end all ranks go on, or all raise.

    They raise if the block did on any of them, or if a fact differs. If they go on, the facts gain a "number" that is
    the same on all ranks, and that no other agreement of this group has.
    """
    facts: dict[str, Any] = {}
    own_error = None
    try:
        yield facts
    except Exception as error:
        own_error = error
    complaint = None
    if own_error is not None:
        complaint = TypeError if isinstance(own_error, TypeError) else ValueError, str(own_error)
    reports: list[Any] = [None] * group.size()
    dist.all_gather_object(reports, (complaint, facts, next(_agreements)), group)
    for rank, (complaint, _, _) in enumerate(reports):
        if complaint:
            kind, message = complaint
            raise kind(f"ring_attention on rank {rank} of its group: {message}") from own_error
    for rank, (_, theirs, _) in enumerate(reports):
        for name, first in reports[0][1].items():
            if theirs.get(name) != first:
                raise ValueError(
                    f"ring_attention needs the same {name} on all ranks of its group, "
                    f"got {first!r} on rank 0 and {theirs.get(name)!r} on rank {rank}"
                )
    facts["number"] = reports[0][2]


@contextlib.contextmanager
def passing_on(group: dist.ProcessGroup, tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """While the block runs, send `tensors` to the next rank. What it yields then holds the previous rank's.

    NCCL's stream waits only for kernels that were launched before the block, so the block's own run beside it.
    NCCL matches messages by their order, and would deadlock on a ring of sends that are not batched with the receives.
    """
    following, previous = (group.rank() + 1) % group.size(), (group.rank() - 1) % group.size()
    leaving = {name: tensor.contiguous() for name, tensor in tensors.items()}
    arriving = {name: torch.empty_like(tensor) for name, tensor in leaving.items()}
    messages = [
        dist.P2POp(operation, buffers[name], group=group, tag=_TAGS[name], group_peer=peer)
        for name, tensor in leaving.items()
        if tensor.numel()
        for operation, buffers, peer in ((dist.isend, leaving, following), (dist.irecv, arriving, previous))
    ]
    transfers = dist.batch_isend_irecv(messages) if messages else []
    yield arriving
    for transfer in transfers:
        transfer.wait()
