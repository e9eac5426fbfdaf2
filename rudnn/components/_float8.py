"""A matrix of float8 numbers, read as half-precision tiles. Both half types hold every float8 value exactly."""

import triton
import triton.language as tl

from rudnn.components.tile import Tile
from rudnn.runtime import Component, Value, builtin


@builtin
class Float8:
    """How a byte becomes a number."""

    E5M2 = tl.constexpr("e5m2")
    E4M3 = tl.constexpr("e4m3")
    E4M3_BY_BITS = tl.constexpr("e4m3 by bits")  # before sm_89 there is no instruction, and Triton refuses the type


class Float8Matrix(Component):
    raw: Value  # a matrix of bytes
    format: str
    dtype: Value  # of the tiles

    @triton.jit
    def load_tile(
        self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr, inside: tl.constexpr = False
    ) -> Value:
        raw = self.raw.load_tile(row, col, rows, cols, inside).values
        if self.format == Float8.E5M2:
            half = raw.to(tl.float8e5, bitcast=True).to(tl.float16)
        elif self.format == Float8.E4M3:
            half = raw.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            half = _e4m3_by_bits(raw)
        return Tile.new(half.to(self.dtype))


@triton.jit
def _e4m3_by_bits(raw: Value) -> Value:
    """With its fields moved into float16's, a number is 2⁸ times too small, whether it is normal or subnormal."""
    moved = (raw.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000  # the sign came twice
    half = moved.to(tl.float16, bitcast=True) * 256.0
    # NaN has become 480, and only that overflows here. A comparison would cost twice as many instructions.
    return tl.fma(half * 140.0, tl.zeros_like(half), half)
