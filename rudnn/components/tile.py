"""A two-dimensional tile of values, with its products and row operations."""

import triton
import triton.language as tl

from rudnn.components.layout import EveryPosition
from rudnn.components.softmax import LOG2_E, NOTHING, RowWise
from rudnn.runtime import Component, Value, builtin


@builtin
class TileKind:
    """How a tile accumulates a product."""

    AUTO = tl.constexpr("auto")  # half-precision operands on tensor cores, and float32 in IEEE multiply-adds
    MMA = tl.constexpr("mma")  # on tensor cores, which read float32 operands as TF32
    REGISTER = tl.constexpr("register")  # IEEE float32 multiply-adds
    PLANE_VEC = tl.constexpr("plane_vec")  # one row times a matrix, by broadcasting and reducing
    INTERLEAVED = tl.constexpr("interleaved")  # even and odd k in partial sums of their own; k is at least 32


class Tile(Component):
    """Operations return a new tile, since Triton's values are immutable."""

    values: Value
    kind: Value

    @staticmethod
    @triton.jit
    def new(values: Value, kind: tl.constexpr = TileKind.AUTO) -> Value:
        return Tile(values, kind)

    @staticmethod
    @triton.jit
    def zeros(rows: tl.constexpr, cols: tl.constexpr, dtype: tl.constexpr, kind: tl.constexpr = TileKind.AUTO) -> Value:
        return Tile(tl.full((rows, cols), 0, dtype), kind)

    @triton.jit
    def fill(self, value: Value) -> Value:
        return self.replace(values=tl.broadcast_to(tl.cast(value, self.values.dtype), self.values.shape))

    @triton.jit
    def fill_zero(self) -> Value:
        return self.fill(0)

    @triton.jit
    def transposed(self) -> Value:
        return self.replace(values=tl.trans(self.values))

    @triton.jit
    def to(self, dtype: tl.constexpr) -> Value:
        return self.replace(values=self.values.to(dtype))

    @triton.jit
    def mma(self, lhs: Value, rhs: Value) -> Value:
        """This float32 tile plus lhs · rhs."""
        if self.kind == TileKind.AUTO:
            result = tl.dot(lhs.values, rhs.values, self.values, input_precision="ieee")
        elif self.kind == TileKind.MMA:
            result = tl.dot(lhs.values, rhs.values, self.values, input_precision="tf32")
        elif self.kind == TileKind.REGISTER:
            result = tl.dot(lhs.values.to(tl.float32), rhs.values.to(tl.float32), self.values, input_precision="ieee")
        elif self.kind == TileKind.PLANE_VEC:
            tl.static_assert(self.values.shape[0] == 1, "a PLANE_VEC tile has one row")
            products = tl.trans(lhs.values).to(tl.float32) * rhs.values.to(tl.float32)
            result = self.values + tl.sum(products, 0, keep_dims=True)
        else:
            tl.static_assert(self.kind == TileKind.INTERLEAVED, "kind must be a TileKind")
            lhs_even, lhs_odd = _even_and_odd_columns(lhs.values)
            rhs_even, rhs_odd = _even_and_odd_columns(tl.trans(rhs.values))
            even = tl.dot(lhs_even, tl.trans(rhs_even), self.values, input_precision="ieee")
            result = even + tl.dot(lhs_odd, tl.trans(rhs_odd), input_precision="ieee")
        return self.replace(values=result)

    @triton.jit
    def row_max(self, base: Value) -> Value:
        return RowWise(tl.maximum(base.values, tl.max(self.values, 1)))

    @triton.jit
    def row_sum(self) -> Value:
        return RowWise(tl.sum(self.values.to(tl.float32), 1))

    @triton.jit
    def exp_diff(self, row_values: Value, unit: Value = 1.0) -> Value:
        """exp(unit · (X − row value)), and 0 for a row with nothing visible."""
        shift = tl.where(row_values.values == NOTHING, 0.0, row_values.values)
        # Subtracting first is exact at the maximum, however large the scores are.
        return self.replace(values=tl.exp2((self.values - shift[:, None]) * (unit * LOG2_E)))

    @triton.jit
    def mul(self, factor: Value) -> Value:
        """X · factor, in this tile's type. The factor is a number, or a tile that multiplies cell by cell."""
        values = self.values
        if values.dtype == tl.float16 or values.dtype == tl.bfloat16:
            values = values.to(tl.float32)  # or Triton would round a constant factor to the tile's type
        product = values * (factor.values if isinstance(factor, Tile) else factor)
        return self.replace(values=product.to(self.values.dtype))

    @triton.jit
    def rowwise_scale(self, scale: Value) -> Value:
        return self.replace(values=(self.values * scale.values[:, None]).to(self.values.dtype))

    @triton.jit
    def scale_mul(self, scale: Value) -> Value:
        return self.rowwise_scale(RowWise(scale.values.to(self.values.dtype)))

    @triton.jit
    def scale_div(self, divisor: Value) -> Value:
        """X / divisor, and 0 where that is 0."""
        by_row = divisor.values[:, None]
        return self.replace(values=tl.where(by_row == 0, 0.0, self.values / by_row).to(self.values.dtype))

    @triton.jit
    def scale_and_mask(self, scale: Value, mask: Value) -> Value:
        """X · scale, and −inf where `mask` hides. None for either skips that work."""
        values = self.values
        if scale is not None:
            values = self.mul(scale).values
        if mask is not None:
            values = tl.where(mask.should_mask(EveryPosition.new(values.shape[0], values.shape[1])), NOTHING, values)
        return self.replace(values=values)

    @triton.jit
    def softmax(self, mask: Value, state: Value, factor: Value, dtype: tl.constexpr = tl.float32) -> Value:
        """One online step. Gives the weights as `dtype`, not normalised; the new state; and the old sums' factor."""
        scores = self.to(tl.float32).scale_and_mask(factor, mask)
        maximum = scores.row_max(state.maximum)
        weights = scores.exp_diff(maximum, state.unit)
        rescale = state.rescale(maximum)
        total = RowWise(tl.fma(state.total.values, rescale.values, weights.row_sum().values))
        return weights.to(dtype), state.replace(maximum=maximum, total=total), rescale

    @triton.jit
    def copy_from(self, source: Value, ident: tl.constexpr, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr) -> Value:
        """`source` in this tile's type: m × k for "lhs", k × n for "rhs", m × n for "acc" and "out".

        The source is a tile, anything with `load_tile`, or None for zeros.
        """
        tl.static_assert(ident == "lhs" or ident == "rhs" or ident == "acc" or ident == "out", "unknown ident")
        rows: tl.constexpr = k if ident == "rhs" else m
        cols: tl.constexpr = k if ident == "lhs" else n
        if source is None:
            values = tl.full((rows, cols), 0, self.values.dtype)
        elif isinstance(source, Tile):
            tl.static_assert(source.values.shape[0] == rows and source.values.shape[1] == cols, "wrong source shape")
            values = source.values
        else:
            values = source.load_tile(0, 0, rows, cols).values
        return self.replace(values=values.to(self.values.dtype))

    @triton.jit
    def load_mask_from_strided_tile(self, source: Value) -> Value:
        """1 where `source` is nonzero: a cast could round a small value to 0."""
        data = source.load_tile(0, 0, self.values.shape[0], self.values.shape[1]).values
        return self.replace(values=(data != 0).to(self.values.dtype))

    @triton.jit
    def should_mask(self, local_pos: Value) -> Value:
        hidden = self.values != 0
        if isinstance(local_pos, EveryPosition):
            return tl.trans(hidden) if local_pos.transposed else hidden
        else:
            index = local_pos[0] * hidden.shape[1] + local_pos[1]
            picked = tl.gather(tl.ravel(hidden).to(tl.int32), tl.ravel(index + tl.zeros((1,), tl.int32)), 0)
            return _shaped_as(picked, index) != 0

    @triton.jit
    def write_results(self, destination: Value, row: Value = 0, col: Value = 0) -> None:
        """Cast and store, without normalising, to anything with `store_tile`."""
        destination.store_tile(row, col, self)


@triton.jit
def _even_and_odd_columns(values: Value) -> Value:
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))


@triton.jit
def _shaped_as(flat: Value, model: Value) -> Value:
    shaped = model + tl.full((), 0, tl.int32)
    if len(shaped.shape) == 0:
        return tl.sum(flat)
    else:
        return tl.reshape(flat, shaped.shape)
