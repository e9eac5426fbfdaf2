"""Softmax along the last axis, and its gradient. A program takes whole rows: in one tile if they fit, else twice."""

import triton
import triton.language as tl

from rudnn._ops.torch_masks import load_hidden
from rudnn.components import MaskConfig, MaskLayout, MaskTile, SoftmaxState, TensorMask, TensorOutput, TensorView, Tile
from rudnn.runtime import Value


@triton.jit
def softmax_kernel(
    x_state: Value,
    keep_state: Value,
    out_state: Value,
    factor: Value,
    unit: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
    fits: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """out = softmax(unit · factor · x) over what `keep` leaves. `unit` is positive; `factor` may be None."""
    index, row = _locate(TensorView.new(x_state), rows)
    x = TensorView.new(x_state).matrix(index)
    out = TensorOutput.new(out_state).matrix(index)
    keep = None if keep_state is None else TensorMask.new(keep_state).matrix(index)
    state = SoftmaxState.new(rows, unit)
    if fits:
        mask = _mask_at(x, keep, row, 0, rows, cols)
        weights, state, _ = x.load_tile(row, 0, rows, cols).softmax(mask, state, factor)
        weights.scale_div(state.total).write_results(out, row, 0)
    else:
        tiles = tl.cdiv(x.cols, cols)
        for tile in tl.range(tiles, num_stages=stages):
            mask = _mask_at(x, keep, row, tile * cols, rows, cols)
            _weights, state, _rescale = x.load_tile(row, tile * cols, rows, cols).softmax(mask, state, factor)
        for tile in tl.range(tiles, num_stages=stages):
            col = (tiles - 1 - tile) * cols  # backwards, since the row's end is likeliest to be still in L2
            mask = _mask_at(x, keep, row, col, rows, cols)
            scores = x.load_tile(row, col, rows, cols).to(tl.float32).scale_and_mask(factor, mask)
            scores.exp_diff(state.maximum, unit).scale_div(state.total).write_results(out, row, col)


@triton.jit
def softmax_backward_kernel(
    y_state: Value,
    grad_state: Value,
    out_state: Value,
    scale: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
    fits: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """out = scale · y · (grad − Σ y · grad). A hidden cell's y is 0, so no mask is needed."""
    index, row = _locate(TensorView.new(y_state), rows)
    y = TensorView.new(y_state).matrix(index)
    grad = TensorView.new(grad_state).matrix(index)
    out = TensorOutput.new(out_state).matrix(index)
    if fits:
        weights, upstream = _load_both(y, grad, row, 0, rows, cols)
        mean = Tile.new(weights * upstream).row_sum().values
        Tile.new(scale * (weights * (upstream - mean[:, None]))).write_results(out, row, 0)
    else:
        tiles = tl.cdiv(y.cols, cols)
        mean = tl.zeros((rows,), tl.float32)
        for tile in tl.range(tiles, num_stages=stages):
            weights, upstream = _load_both(y, grad, row, tile * cols, rows, cols)
            mean += Tile.new(weights * upstream).row_sum().values
        for tile in tl.range(tiles, num_stages=stages):
            col = (tiles - 1 - tile) * cols
            weights, upstream = _load_both(y, grad, row, col, rows, cols)
            Tile.new(scale * (weights * (upstream - mean[:, None]))).write_results(out, row, col)


@triton.jit
def _locate(view: Value, rows: tl.constexpr) -> Value:
    """This program's matrix, as an index along the leading axes, and its first row there."""
    row_tiles = tl.cdiv(view.shape(view.rank() - 2), rows)
    rest = tl.program_id(0) // row_tiles
    index = ()
    for axis in tl.static_range(view.rank() - 3, -1, -1):
        index = (rest % view.shape(axis),) + index  # type: ignore[assignment]  # noqa: RUF005
        rest //= view.shape(axis)
    return index, tl.program_id(0) % row_tiles * rows


@triton.jit
def _mask_at(x: Value, keep: Value, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
    mask = MaskTile.new((x.rows, x.cols), MaskConfig(MaskLayout(rows, cols), materialized=keep is not None))
    if keep is None:
        return mask.update((row, col))
    else:
        return mask.update((row, col), load_hidden(keep, row, col, rows, cols))


@triton.jit
def _load_both(y: Value, grad: Value, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
    weights, upstream = y.load_tile(row, col, rows, cols), grad.load_tile(row, col, rows, cols)
    return weights.values.to(tl.float32), upstream.values.to(tl.float32)
