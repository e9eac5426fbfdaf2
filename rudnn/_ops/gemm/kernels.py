"""The product loop, for operands that are matrices or patches of images."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rudnn._ops.gemm.patches import PatchConfig, PatchView
from rudnn.components import BiasGlobalReader, StageMemoryConfig, TensorOutput, TensorView, Tile
from rudnn.runtime import Component, Constant, Value

# Programs that run together take this many row tiles, column by column, so that both operands stay in L2.
BAND = tl.constexpr(8)


@dataclass(frozen=True)
class Storage(Constant):
    """How an operand's matrices lie in its tensor."""

    transposed: bool
    patches: PatchConfig | None


class OperandView(Component):
    """One matrix for each group."""

    view: Value
    pixels: Value
    storage: Storage

    @triton.jit
    def matrix(self, group: Value) -> Value:
        if self.storage.patches is None:
            return self.view.matrix((group,))
        else:
            return PatchView(self.view, group, self.pixels, self.storage.patches)

    @triton.jit
    def load_tile(self, group: Value, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
        if self.storage.transposed:
            return self.matrix(group).load_tile(col, row, cols, rows).transposed()
        else:
            return self.matrix(group).load_tile(row, col, rows, cols)


# m and n only count tiles. The other counts are worth a variant at 1, where a loop or a division goes.
@triton.jit(do_not_specialize=["m", "n"], do_not_specialize_on_alignment=["groups", "steps", "splits"])
def product_kernel(
    lhs_state: Value,
    lhs_map: Value,
    rhs_state: Value,
    rhs_map: Value,
    out_state: Value,
    out_map: Value,
    bias_state: Value,
    pixels: Value,
    groups: Value,
    m: Value,
    n: Value,
    steps: Value,
    splits: Value,
    lhs_storage: tl.constexpr,
    rhs_storage: tl.constexpr,
    out_storage: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
    depth: tl.constexpr,
    kind: tl.constexpr,
    persistent: tl.constexpr,
) -> None:
    """out[group · splits + split] = bias[group] + lhs[group] · rhs[group], over that split's `steps` tiles of k."""
    lhs = OperandView(TensorView.new(lhs_state, lhs_map), pixels, lhs_storage)
    rhs = OperandView(TensorView.new(rhs_state, rhs_map), pixels, rhs_storage)
    out = OperandView(TensorOutput.new(out_state, out_map), pixels, out_storage)
    bias = TensorView.new(bias_state)
    if persistent:
        # Flattening the loops over tiles and over k loads the next tile's operands while this one's results are stored.
        # Triton stops pipelining a flattened loop whose accumulator starts from memory, so a bias rules it out.
        tiles = groups * splits * tl.cdiv(m, rows) * tl.cdiv(n, cols)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=bias is None):
            _multiply_tile(lhs, rhs, out, bias, _locate(tile, m, n, rows, cols), steps, splits, rows, cols, depth, kind)
    else:
        place = _locate(tl.program_id(0), m, n, rows, cols)
        _multiply_tile(lhs, rhs, out, bias, place, steps, splits, rows, cols, depth, kind)


@triton.jit
def _multiply_tile(
    lhs: Value,
    rhs: Value,
    out: Value,
    bias: Value,
    place: Value,
    steps: Value,
    splits: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
    depth: tl.constexpr,
    kind: tl.constexpr,
) -> None:
    part, row, col = place
    group, split = part // splits, part % splits
    reader = _bias_reader(bias, group, split, col, cols).load_stage()
    total = Tile.zeros(rows, cols, tl.float32, kind).copy_from(reader.stage(), "acc", rows, cols, depth)
    # A loop that might not run gives the accumulator a second definition, for which ptxas may serialise the products.
    for step in range(tl.maximum(steps, 1)):
        k = (split * steps + step) * depth
        total = total.mma(lhs.load_tile(group, row, k, rows, depth), rhs.load_tile(group, k, col, depth, cols))
    total.write_results(out.matrix(part), row, col)


@triton.jit(do_not_specialize=["m", "n", "splits"])
def sum_splits_kernel(
    partial_state: Value,
    out_state: Value,
    pixels: Value,
    m: Value,
    n: Value,
    splits: Value,
    out_storage: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
) -> None:
    """Add each group's float32 partial products in a fixed order, which atomics would not keep."""
    partials = TensorView.new(partial_state)
    out = OperandView(TensorOutput.new(out_state), pixels, out_storage)
    group, row, col = _locate(tl.program_id(0), m, n, rows, cols)
    total = tl.zeros((rows, cols), tl.float32)
    for split in tl.range(splits, num_stages=4):
        total += partials.matrix((group * splits + split,)).load_tile(row, col, rows, cols).values
    Tile.new(total).write_results(out.matrix(group), row, col)


@triton.jit
def _locate(tile: Value, m: Value, n: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
    """Which matrix of the output a tile belongs to, and its first row and column there."""
    row_tiles, col_tiles = tl.cdiv(m, rows), tl.cdiv(n, cols)
    matrix, within = tile // (row_tiles * col_tiles), tile % (row_tiles * col_tiles)
    first, in_band = within // (BAND * col_tiles) * BAND, within % (BAND * col_tiles)
    height = tl.minimum(row_tiles - first, BAND)
    return matrix, (first + in_band % height) * rows, in_band // height * cols


@triton.jit
def _bias_reader(bias: Value, group: Value, split: Value, col: Value, cols: tl.constexpr) -> Value:
    """Splits after the first get a view of no columns, so the bias is counted once."""
    config: tl.constexpr = StageMemoryConfig(cols, tl.float32)
    if bias is None:
        return BiasGlobalReader.new(None, config)
    else:
        row = bias.matrix((group,))
        return BiasGlobalReader.new(row.cut_cols(col, tl.where(split == 0, row.cols - col, 0)), config)
