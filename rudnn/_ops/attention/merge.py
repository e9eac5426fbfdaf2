"""Merging attention results over disjoint keys."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rudnn._ops.arguments import require_tensor
from rudnn._ops.attention.checks import require_equal, require_shape
from rudnn._ops.operators import Operator
from rudnn._ops.sizes import cdiv, next_power_of_2
from rudnn.components import RowWise, SoftmaxState, TensorOutput, TensorView, Tile
from rudnn.components.softmax import NOTHING
from rudnn.runtime import MAX_HEAD_SIZE, Plan, Value, launch

_CELLS_PER_PROGRAM = 4096


def merge_attention(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The (output, LSE) over all keys, from those over disjoint parts of them. Differentiable in both arguments.

    Each argument is a sequence of tensors, or a tensor with the parts along its first axis. An LSE is float32, base e,
    and shaped as its output without the last axis. A part whose LSE is −inf or +inf is empty, and is ignored.
    Give sinks to one part only.
    """
    parts, part_lses = _stacked("outputs", outputs), _stacked("lses", lses)
    require_tensor("outputs", parts)
    require_tensor("lses", part_lses, (torch.float32,), parts.device)
    require_equal("number of parts", outputs=parts.shape[0], lses=part_lses.shape[0])
    if parts.dim() < 2 or not 1 <= parts.shape[-1] <= MAX_HEAD_SIZE:
        raise ValueError(f"outputs must end in a head size from 1 to {MAX_HEAD_SIZE}, got {tuple(parts.shape[1:])}")
    require_shape("lses", part_lses[0], tuple(parts.shape[1:-1]))
    out, lse, _ = _merge_op(parts, part_lses)
    return out, lse


def _stacked(name: str, parts: Any) -> Tensor:
    if not isinstance(parts, Tensor | Sequence) or (isinstance(parts, Tensor) and parts.dim() == 0):
        raise TypeError(f"{name} must be a sequence of tensors, or a tensor of parts, got {type(parts).__name__}")
    if len(parts) == 0:
        raise ValueError(f"{name} must hold at least one part, got none")
    if isinstance(parts, Tensor):
        return parts
    require_tensor(f"{name}[0]", parts[0])
    for index, part in enumerate(parts):
        require_tensor(f"{name}[{index}]", part, (parts[0].dtype,), parts[0].device)
        require_shape(f"{name}[{index}]", part, tuple(parts[0].shape))
    return torch.stack(list(parts))


def merge_states(parts: Tensor, part_states: Tensor, unit: float, out: Tensor, lse: Tensor, states: Tensor) -> None:
    """Merge contiguous (parts · B, H, L, Dv) results into `out`, `lse` and `states`.

    `part_states` has a column for each row's maximum and one for its total, or only the first if the totals are 1.
    """
    rows, width = lse.numel(), next_power_of_2(out.shape[3])
    count = parts.shape[0] // out.shape[0]
    # A decode step has few rows and many parts, which one program should load at once.
    depth = next_power_of_2(count) if count <= 4 else _CELLS_PER_PROGRAM // max(width, 128)
    plan = Plan(rows=max(_CELLS_PER_PROGRAM // width // depth, 1), cols=width, depth=depth)
    sizes = (rows, count, out.shape[1], out.shape[2])
    tensors = (parts, part_states, out, lse, states)
    shape = (out.shape[3], part_states.shape[3], plan.rows, plan.cols, plan.depth)
    launch(attention_merge, (cdiv(rows, plan.rows),), plan, *tensors, *out.stride()[:3], *sizes, unit, *shape)


def _merge(parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, states = _allocate(parts, lses)
    if rows := lse.numel():
        flat_parts = parts.contiguous().view(len(parts), 1, rows, -1)
        flat_lses = lses.contiguous().view(len(parts), 1, rows, 1)
        merge_states(flat_parts, flat_lses, 1.0, out.view(1, 1, rows, -1), lse, states)
    return out, lse, states


def _allocate(parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return parts.new_empty(parts.shape[1:]), lses.new_empty(lses.shape[1:]), lses.new_empty((*lses.shape[1:], 2))


def _merge_backward(
    grad_out: Tensor, grad_lse: Tensor, parts: Tensor, lses: Tensor, out: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    grad_parts, grad_lses = _allocate_gradients(grad_out, grad_lse, parts, lses, out, states)
    count, rows, width = len(parts), grad_lse.numel(), parts.shape[-1]
    plan = Plan(rows=_CELLS_PER_PROGRAM // next_power_of_2(width), cols=next_power_of_2(width))
    launch(
        attention_merge_backward,
        (cdiv(rows, plan.rows),),
        plan,
        *(TensorView.tile_state(tensor.reshape(rows, width), fixed_width=True) for tensor in (grad_out, out)),
        *(TensorView.tile_state(each.reshape(count, rows, width), fixed_width=True) for each in (parts, grad_parts)),
        TensorView.tile_state(grad_lse.reshape(rows, 1)),
        TensorView.tile_state(states.reshape(rows, 2)),
        *(TensorView.tile_state(tensor.reshape(count, rows).T) for tensor in (lses, grad_lses)),
        plan.rows,
        plan.cols,
    )
    return grad_parts, grad_lses


def _allocate_gradients(
    grad_out: Tensor, grad_lse: Tensor, parts: Tensor, lses: Tensor, out: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    return parts.new_empty(parts.shape), lses.new_empty(lses.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[0], output[2])
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return _merge_backward_op(grad_out, grad_lse, *ctx.saved_tensors)


_merge_op = Operator("merge_attention", _merge, _allocate)
_merge_op.differentiate_by(_differentiate, _save)
_merge_backward_op = Operator("merge_attention_backward", _merge_backward, _allocate_gradients)
_merge_backward_op.forbid_gradient("merge_attention")


@triton.jit(do_not_specialize=["row_count", "part_count", "heads", "length"])
def attention_merge(
    parts: Value,
    part_states: Value,
    out: Value,
    lse: Value,
    states: Value,
    batch_stride: Value,
    head_stride: Value,
    row_stride: Value,
    row_count: Value,
    part_count: Value,
    heads: Value,
    length: Value,
    unit: Value,
    width: tl.constexpr,
    state_columns: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """An online softmax over the parts. Its rows run through all batch items and heads."""
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    matrix, query = row // length, row % length
    col = tl.arange(0, cols)
    state = SoftmaxState.new(rows, unit)
    output = Tile.zeros(rows, cols, tl.float32)
    for first in range(0, part_count, depth):
        part = (first + tl.arange(0, depth)).to(tl.int64)[None, :]
        exists = (row < row_count)[:, None] & (part < part_count)
        saved = part_states + (part * row_count + row[:, None]) * state_columns
        maxima = Tile.new(tl.load(saved, exists, NOTHING))
        if state_columns == 1:
            maxima = Tile.new(_as_scores(maxima.values))
        maximum = maxima.row_max(state.maximum)
        weights = maxima.exp_diff(maximum, state.unit)
        if state_columns == 2:
            weights = weights.mul(Tile.new(tl.load(saved + 1, exists, 0.0)))
        rescale = state.rescale(maximum)
        total = RowWise(tl.fma(state.total.values, rescale.values, weights.row_sum().values))
        state = state.replace(maximum=maximum, total=total)
        cells = parts + ((part * row_count + row[:, None]) * width)[:, :, None] + col[None, None, :]
        values = tl.load(cells, exists[:, :, None] & (col < width)[None, None, :], 0.0).to(tl.float32)
        values = tl.where((maxima.values == NOTHING)[:, :, None], 0.0, values)
        output = Tile.new(output.scale_mul(rescale).values + tl.sum(weights.values[:, :, None] * values, 1))

    starts = matrix // heads * batch_stride + matrix % heads * head_stride + query * row_stride
    merged = output.scale_div(state.total).to(out.dtype.element_ty).values
    tl.store(out + starts[:, None] + col[None, :], merged, (row < row_count)[:, None] & (col < width)[None, :])
    tl.store(lse + row, state.log_sum_exp().values, row < row_count)
    tl.store(states + 2 * row, state.maximum.values, row < row_count)
    tl.store(states + 2 * row + 1, state.total.values, row < row_count)


@triton.jit
def _as_scores(lses: Value) -> Value:
    """FlashAttention 2 marks a row that saw no key with +inf, and most other kernels with −inf."""
    return tl.where(lses == float("inf"), NOTHING, lses)


@triton.jit
def attention_merge_backward(
    grad_out: Value,
    out: Value,
    parts: Value,
    grad_parts: Value,
    grad_lse: Value,
    states: Value,
    lses: Value,
    grad_lses: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows
    upstream = TensorView.new(grad_out).matrix().load_tile(row, 0, rows, cols).to(tl.float32)
    merged = TensorView.new(out).matrix().load_tile(row, 0, rows, cols)
    delta = upstream.mul(merged).row_sum().values
    delta -= TensorView.new(grad_lse).matrix().load_rowwise(row, 0, rows).values
    saved, scores = TensorView.new(states).matrix(), TensorView.new(lses).matrix()
    maximum, total = saved.load_rowwise(row, 0, rows), saved.load_rowwise(row, 1, rows)
    for part in range(scores.cols):
        score = Tile.new(_as_scores(scores.load_rowwise(row, part, rows).values)[:, None])
        weight = score.exp_diff(maximum).scale_div(total).row_sum()
        upstream.rowwise_scale(weight).write_results(TensorOutput.new(grad_parts).matrix((part,)), row)
        values = TensorView.new(parts).matrix((part,)).load_tile(row, 0, rows, cols)
        pull = upstream.mul(values).row_sum().values - delta
        gradient = tl.where(weight.values == 0, 0.0, weight.values * pull)
        TensorOutput.new(grad_lses).matrix().store_rowwise(row, part, RowWise(gradient))
