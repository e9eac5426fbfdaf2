"""Changes that a seeded fault of any operation can make, and what the correct functions share."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import CallState


def softmax_or_zeros(scores: Tensor, dim: int = -1) -> Tensor:
    empty = (scores == -math.inf).all(dim, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(dim).masked_fill(empty, 0)


def positions(tensor: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, shaped to broadcast. Negative axes that the tensor lacks have index 0."""
    if tensor.dim() < -axis:
        return tensor.new_zeros((), dtype=torch.int64)
    return torch.arange(tensor.shape[axis], device=tensor.device).view(-1, *[1] * (-axis - 1))


def zero_from(axis: int, first: int) -> Callable[[Tensor, CallState], Tensor]:
    return lambda tensor, _: tensor.masked_fill(positions(tensor, axis) >= first, 0)


def zero_tail(axis: int, tile: int) -> Callable[[Tensor, CallState], Tensor]:
    """Loses the partial tile that follows the whole ones."""

    def change(tensor: Tensor, call: CallState) -> Tensor:
        size = tensor.shape[axis] if tensor.dim() >= -axis else 0
        return zero_from(axis, size // tile * tile)(tensor, call) if size > tile else tensor

    return change


def zeroed(tensor: Tensor, _: CallState) -> Tensor:
    return tensor * 0


def unwritten(tensor: Tensor, _: CallState) -> Tensor:
    return tensor + torch.empty_like(tensor)


def rounded(tensor: Tensor, call: CallState) -> Tensor:
    return tensor.to(call.dtype).float()


def rounded_sum(parts: Iterable[Tensor], call: CallState) -> Tensor:
    """The running sum is kept in the call's type."""
    return reduce(lambda total, part: rounded(total + part, call), parts, torch.zeros(()))


def truncated(tensor: Tensor, call: CallState) -> Tensor:
    """Cut to the digits of the call's type, where rounding to nearest was due."""
    return _cut(tensor, {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}[call.dtype])


def as_tf32(tensor: Tensor, _: CallState) -> Tensor:
    return _cut(tensor, 13) if tensor.dtype == torch.float32 else tensor


def _cut(tensor: Tensor, bits: int) -> Tensor:
    values = tensor.detach()
    return tensor + ((values.view(torch.int32) >> bits << bits).view(torch.float32) - values).nan_to_num(0, 0, 0)


def read_at(tensor: Tensor, strides: Iterable[int], offset: int) -> Tensor:
    """What a kernel reads if it believes these strides and this offset, where they stay in the buffer."""
    strides = tuple(strides)
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if not tensor.numel() or last >= tensor.untyped_storage().nbytes() // tensor.element_size():
        return tensor
    wrong = tensor.detach().as_strided(tensor.shape, strides, offset)
    return torch.where(wrong == tensor, tensor, wrong)


def as_contiguous(tensor: Tensor, _: CallState) -> Tensor:
    return read_at(tensor, torch.empty(tensor.shape, device="meta").stride(), int(tensor.storage_offset()))


def with_unit_stride(tensor: Tensor, _: CallState) -> Tensor:
    return read_at(tensor, (*tensor.stride()[:-1], 1), int(tensor.storage_offset())) if tensor.dim() else tensor


def aligned_down(tensor: Tensor, _: CallState) -> Tensor:
    excess = tensor.data_ptr() % 16 // tensor.element_size()
    return read_at(tensor, tensor.stride(), max(int(tensor.storage_offset()) - excess, 0))


def wrapping(*axes: int) -> Callable[[Tensor, CallState], Tensor]:
    """Loses the elements whose offset along these axes, or along all, does not fit 32 bits."""

    def change(tensor: Tensor, _: CallState) -> Tensor:
        present = [axis for axis in axes or range(-tensor.dim(), 0) if -axis <= tensor.dim()]
        offsets = sum(positions(tensor, axis) * tensor.stride(axis) for axis in present)
        return tensor.masked_fill(torch.as_tensor(offsets >= 2**31, device=tensor.device), 0)

    return change


def overwritten(tensor: Tensor, _: CallState) -> Tensor:
    """Uses the caller's tensor as scratch space, after reading it."""
    copy = tensor.clone()
    if tensor.numel() and tensor.is_contiguous():
        tensor.data.view(-1)[-1] += 1
    return copy


def stale(value: Any, call: CallState) -> Any:
    """The last call's value, if that call had the same shapes and type."""
    key = (call.shapes, call.dtype, getattr(value, "shape", None), getattr(value, "dtype", None))
    if key not in call.memory:
        call.memory.clear()
        call.memory[key] = value.detach().clone() if isinstance(value, Tensor) else value
    kept = call.memory[key]
    return torch.where(kept == value, value, kept) if isinstance(value, Tensor) else kept


def stale_at_its_address(tensor: Tensor, call: CallState) -> Tensor:
    """As `stale`, but only for the very tensor of the last call."""
    if call.memory.get("tensor") is not tensor:
        call.memory.update(tensor=tensor, contents=tensor.detach().clone())
    return torch.where(call.memory["contents"] == tensor, tensor, call.memory["contents"])


def in_workspace(result: Tensor, call: CallState) -> Tensor:
    """Later calls of the same shape write over this result."""
    key = (result.shape, result.dtype)
    if key not in call.memory:
        call.memory.clear()
    for earlier in call.memory.setdefault(key, []):
        earlier.copy_(result.detach())
    call.memory[key].append(result.data)
    return result
