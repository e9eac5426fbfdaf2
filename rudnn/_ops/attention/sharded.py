"""Attention on DTensors: each rank attends with its own shard of q, and nothing passes between ranks.

torch's own rules for an operator would gather whatever does not fit them. Here that is an error instead. Every check
covers all ranks of the mesh, so that they raise together.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from rudnn._ops.arguments import is_dtensor
from rudnn._ops.attention.call import Call
from rudnn._ops.attention.ops import attention_op

_SCORES = ("batch", "head", "query", "key")
_KEYED = ("batch", "key head", "sequence", "channel")
_CACHE = ("page", "key head", "sequence", "channel")
# What the last axes of each of a call's tensors run along.
_AXES = {
    "q": ("batch", "head", "sequence", "channel"),
    "k": _KEYED,
    "v": _KEYED,
    "bias": _SCORES,
    "sinks": ("head",),
    "mask": _SCORES,
    "mask_blocks": _SCORES,
    "alibi_slopes": ("batch", "head"),
    "key_lengths": ("batch",),
    "query_starts": ("batch",),
    "key_starts": ("batch",),
    "block_table": ("batch", "page"),
    "k_scale": ("key head",),
    "v_scale": ("key head",),
}
_PUBLIC_NAMES = {"query_starts": "cu_seqlens_q", "key_starts": "cu_seqlens_k"}


class _Sharding(NamedTuple):
    """How one tensor lies on the mesh."""

    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    cuts: tuple[int | None, ...]  # for each axis of the mesh, the tensor's axis that it shards

    def held(self, axis: int, mesh: tuple[int, ...], place: tuple[int, ...]) -> range:
        """The indices that the rank at `place` has. Shards are cut as by `torch.chunk`, so the last may be empty."""
        indices = range(self.shape[axis])
        for cut, ranks, index in zip(self.cuts, mesh, place, strict=True):
            if cut == axis:
                size = -(-len(indices) // ranks)
                indices = indices[index * size : (index + 1) * size]
        return indices


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The output and the LSE, sharded like q."""
    tensors = {
        name: each for name, each in zip(Call._fields, call, strict=True) if isinstance(each, Tensor) and name != "seed"
    }
    _require_one_mesh(tensors)
    q: Any = call.q
    mesh, place = q.device_mesh, q.device_mesh.get_coordinate()
    if place is None:
        raise ValueError("this process is not in the mesh of q")
    ranks = tuple(mesh.size(axis) for axis in range(mesh.ndim))  # torch 2.11 cannot compile `mesh.shape`
    shardings = tuple(_sharding(name, tensor, call.block_table is not None, ranks) for name, tensor in tensors.items())
    indices, shard = _local_indices(shardings, ranks, tuple(place))
    local: dict[str, Any] = {}
    for (name, tensor), sharding, index in zip(tensors.items(), shardings, indices, strict=True):
        if isinstance(tensor, DTensor):
            # Where ranks share a tensor but not their queries, each finds a part of its gradient.
            cuts = zip(tensor.placements, sharding.cuts, shardings[0].cuts, strict=True)
            gradient = [Partial() if cut is None and by is not None else own for own, cut, by in cuts]
            tensor = tensor.to_local(grad_placements=gradient)
        local[name] = tensor[index]
    if call.seed is not None:  # ranks whose generators agree must not drop the same weights of different queries
        local["seed"] = call.seed + shard
    out, lse, _ = attention_op(*call._replace(**local))
    return _like(q, out, (*q.shape[:3], call.v.shape[3])), _like(q, lse, tuple(q.shape[:3]))


def _require_one_mesh(tensors: dict[str, Any]) -> None:
    sharded = next(name for name, tensor in tensors.items() if is_dtensor(tensor))
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            if tensor.device_mesh != tensors["q"].device_mesh:
                raise ValueError(f"{name} must be on q's mesh {tensors['q'].device_mesh}, got {tensor.device_mesh}")
        elif name in ("q", "k", "v"):
            raise TypeError(f"{sharded} is a DTensor, so q, k and v must all be, but {name} is a plain tensor")
        elif tensor.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{name} requires a gradient, of which each rank finds only a part, so it must be a DTensor"
            )


def _sharding(field: str, tensor: Tensor, paged: bool, mesh: tuple[int, ...]) -> _Sharding:
    """A plain tensor counts as replicated."""
    name = _PUBLIC_NAMES.get(field, field)
    axes = _CACHE if field in ("k", "v") and paged else _AXES[field]
    axes = axes[len(axes) - tensor.dim() :]
    placements = tensor.placements if isinstance(tensor, DTensor) else [Replicate()] * len(mesh)
    cuts = [_cut(name, axes, each, ranks) for each, ranks in zip(placements, mesh, strict=True)]
    return _Sharding(name, axes, tuple(map(int, tensor.shape)), tuple(cuts))


def _cut(name: str, axes: tuple[str, ...], placement: Placement, ranks: int) -> int | None:
    if ranks == 1 or placement.is_replicate():
        return None
    if type(placement) is not Shard:
        raise ValueError(
            f"{name} must be replicated, or sharded by batch or by head, got {placement!r}: redistribute it"
        )
    if (axis := axes[placement.dim]) not in ("batch", "head", "key head"):
        remedy = "use rudnn.ring_attention" if axis == "sequence" else "redistribute it"
        raise ValueError(f"{name} may be sharded only by batch or by head, but is along its {axis} axis: {remedy}")
    return placement.dim % len(axes)


@torch.compiler.assume_constant_result
def _local_indices(
    shardings: tuple[_Sharding, ...], mesh: tuple[int, ...], place: tuple[int, ...]
) -> tuple[list[tuple[slice, ...]], int]:
    """What this rank needs of each tensor's local part, and a number that tells its shard of q from the others."""
    q = shardings[0]
    first = q.held(0, mesh, place).start * q.shape[1] + q.held(1, mesh, place).start
    return _indices_of_all(shardings, mesh)[place], first


@functools.lru_cache(maxsize=256)
def _indices_of_all(
    shardings: tuple[_Sharding, ...], mesh: tuple[int, ...]
) -> dict[tuple[int, ...], list[tuple[slice, ...]]]:
    return {
        place: [_index(shardings[0], tensor, mesh, place) for tensor in shardings]
        for place in itertools.product(*map(range, mesh))
    }


def _index(q: _Sharding, tensor: _Sharding, mesh: tuple[int, ...], place: tuple[int, ...]) -> tuple[slice, ...]:
    index = []
    for axis, (kind, size) in enumerate(zip(tensor.axes, tensor.shape, strict=True)):
        needed, held = range(size), tensor.held(axis, mesh, place)
        if kind == "key head":
            needed = _key_heads(q.held(1, mesh, place), q.shape[1], size)
        elif kind in q.axes[:2] and size == q.shape[q.axes.index(kind)]:  # or else it broadcasts, or q is packed
            needed = q.held(q.axes.index(kind), mesh, place)
        if needed and not (needed[0] in held and needed[-1] in held):
            raise ValueError(
                f"the shards of {tensor.name} do not line up with q's: along its {kind} axis, the rank at {place} in "
                f"the mesh needs {_spelt(needed)} and has {_spelt(held)}. Replicate {tensor.name}, or shard it like q"
            )
        first = needed.start - held.start if needed else 0
        index.append(slice(first, first + len(needed)))
    return tuple(index)


def _key_heads(heads: range, all_heads: int, all_key_heads: int) -> range:
    """Those that these query heads read. A kernel gives each of them an equal share of its query heads."""
    if not heads:
        return heads
    group = all_heads // all_key_heads
    read = range(heads[0] // group, heads[-1] // group + 1)
    shares = {min(heads.stop, (head + 1) * group) - max(heads.start, head * group) for head in read}
    if len(shares) > 1:
        raise ValueError(
            f"the shards of q split its groups of {group} heads unevenly: one has query heads {_spelt(heads)}, which "
            f"read key heads {_spelt(read)}. Shard q into whole groups, or repeat the heads of k and v"
        )
    return read


def _spelt(indices: range) -> str:
    return "none" if not indices else str(indices[0]) if len(indices) == 1 else f"{indices[0]} to {indices[-1]}"


def _like(q: DTensor, local: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The strides must be the same on all ranks, and a small shard cannot show the order of its axes."""
    rows_first = len(shape) == 4 and 0 < q.stride(1) < q.stride(2)
    order = (0, 2, 1, 3) if rows_first else tuple(range(len(shape)))  # each is its own inverse
    local = local.permute(order).contiguous().permute(order)
    strides = torch.empty([shape[axis] for axis in order], device="meta").permute(order).stride()
    placements = [each if type(each) is Shard and each.dim < 2 else Replicate() for each in q.placements]
    return DTensor.from_local(local, q.device_mesh, placements, shape=torch.Size(shape), stride=strides)
