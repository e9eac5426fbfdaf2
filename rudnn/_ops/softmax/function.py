"""`rudnn.softmax`: its arguments, its torch operators and their launches."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from rudnn._ops.arguments import require_broadcast, require_number, require_tensor
from rudnn._ops.operators import Operator
from rudnn._ops.sizes import cdiv, next_power_of_2, require_indexable
from rudnn._ops.softmax.kernels import softmax_backward_kernel, softmax_kernel
from rudnn._ops.softmax.plans import Rows, plan_softmax, plan_softmax_backward
from rudnn.components import TensorView
from rudnn.components.views import widest_vector
from rudnn.runtime import Plan, Target, launch, remembered, shrinks_to_fit, target_of


@remembered
def softmax(x: torch.Tensor, dim: int = -1, *, scale: float = 1.0, mask: torch.Tensor | None = None) -> torch.Tensor:
    """softmax(scale · x) along `dim`, computed in float32 and rounded once.

    Args:
        x: any shape and strides, in float16, bfloat16 or float32.
        dim: the axis that sums to 1.
        scale: any finite factor.
        mask: boolean, True keeps; it broadcasts to `x` without being expanded.

    Returns:
        A contiguous tensor like `x`; float32 under CUDA autocast, as torch's is. Hidden cells are 0, and so is a whole
        row that is hidden or −inf.
    """
    require_tensor("x", x)
    require_number("scale", scale)
    rank = max(x.dim(), 1)
    if isinstance(dim, bool) or not isinstance(dim, numbers.Integral):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1} for x of shape {tuple(x.shape)}, got {dim}")
    if mask is not None:
        require_tensor("mask", mask, (torch.bool,), x.device)
        require_broadcast("mask", mask.shape, x.shape, "x's shape")
    shape, dim = x.shape or (1,), dim % rank
    require_indexable({"x's cells along dim": shape[dim], "x's rows": math.prod([*shape[:dim], *shape[dim + 1 :]])})
    dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    return _softmax(x, mask, dim, scale, dtype)


def _weights(x: torch.Tensor, mask: torch.Tensor | None, dim: int, scale: float, dtype: torch.dtype) -> torch.Tensor:
    out = _empty_result(x, mask, dim, scale, dtype)
    # A scale's size goes into the exponent, after the maximum is subtracted, so that scores never overflow.
    factor, unit = (math.copysign(1.0, scale), abs(scale)) if abs(scale) > 2**-100 else (scale, 1.0)
    mask = None if mask is None else mask.expand_as(x)
    _launch(softmax_kernel, plan_softmax, (x, mask, out), dim, None if factor == 1 else float(factor), float(unit))
    return out


def _gradient(y: torch.Tensor, grad: torch.Tensor, dim: int, scale: float, dtype: torch.dtype) -> torch.Tensor:
    out = _empty_result(y, grad, dim, scale, dtype)
    _launch(softmax_backward_kernel, plan_softmax_backward, (y, grad, out), dim, float(scale))
    return out


@shrinks_to_fit
def _launch(
    kernel: Any, choose: Callable[[Rows, Target], Plan], tensors: tuple[Any, ...], dim: int, *scalars: float | None
) -> None:
    """`tensors` have one shape: two to read, of which the second may be None, then the one to write."""
    if tensors[0].numel() == 0:
        return
    views = _as_rows(tensors, dim)
    *matrices, count, length = views[0].shape
    read = [view for view in views[:2] if view is not None]
    if views[0].stride(-1) > views[0].stride(-2) > 0:
        loads = "across"
    else:
        loads = "vectors" if all(widest_vector(view) >= 4 for view in read) else "scalars"
    problem = Rows(next_power_of_2(count), next_power_of_2(length), sum(view.element_size() for view in read), loads)
    plan = choose(problem, target_of(views[0].device))
    grid = (math.prod(matrices) * cdiv(count, plan.rows),)
    states = map(TensorView.tile_state, views)
    launch(kernel, grid, plan, *states, *scalars, plan.rows, plan.cols, length <= plan.cols, plan.stages)


def _as_rows(tensors: tuple[Any, ...], dim: int) -> list[Any]:
    """Views with `dim` last, and the other axes merged wherever every tensor allows it."""
    present = [tensor if tensor.dim() else tensor[None] for tensor in tensors if tensor is not None]
    axes: list[tuple[int, list[int]]] = []  # each a size, and its stride in every tensor
    for axis, size in enumerate(present[0].shape):
        if axis == dim or size == 1:
            continue
        strides = [tensor.stride(axis) for tensor in present]
        merges = axes and axes[-1][1] == [size * stride for stride in strides]
        axes.append((size * axes.pop()[0] if merges else size, strides))
    axes = axes or [(1, [0] * len(present))]
    axes.append((present[0].shape[dim], [tensor.stride(dim) for tensor in present]))
    shape = [size for size, _ in axes]
    views = (tensor.as_strided(shape, [steps[at] for _, steps in axes]) for at, tensor in enumerate(present))
    return [None if tensor is None else next(views) for tensor in tensors]


def _empty_result(like: torch.Tensor, other: Any, dim: int, scale: float, dtype: torch.dtype) -> torch.Tensor:
    return like.new_empty(like.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, _, dim, scale, _ = inputs
    ctx.save_for_backward(output)
    ctx.options = (dim, scale, x.dtype)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _softmax_backward(*ctx.saved_tensors, grad, *ctx.options), None, None, None, None


_softmax = Operator("softmax", _weights, _empty_result)
_softmax.differentiate_by(_backward, _save)
_softmax_backward = Operator("softmax_backward", _gradient, _empty_result)
_softmax_backward.forbid_gradient("rudnn.softmax")
