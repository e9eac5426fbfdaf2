"""A tile-shaped window on a flat buffer."""

import triton
import triton.language as tl

from rudnn.components.tile import Tile
from rudnn.runtime import Component, Value


class StridedTile(Component):
    """`length`, `start` and `stride` count vectors. Cells past the buffer read as 0 and are not written."""

    buffer: Value
    length: Value
    start: Value
    stride: Value
    vector_size: int
    column_major: bool
    swizzle: int

    @staticmethod
    @triton.jit
    def new(
        buffer: Value,
        length: Value,
        start: Value,
        stride: Value,
        vector_size: tl.constexpr = 1,
        column_major: tl.constexpr = False,
        swizzle: tl.constexpr = 0,
    ) -> Value:
        """`swizzle` is the mode's width in bytes: 32, 64 or 128, or 0 for none."""
        tl.static_assert(swizzle == 0 or swizzle == 32 or swizzle == 64 or swizzle == 128, "unknown swizzle")
        tl.static_assert(vector_size * buffer.dtype.element_ty.primitive_bitwidth <= 128, "a vector has up to 16 bytes")
        return StridedTile(buffer, length, start, stride, vector_size, column_major, swizzle)

    @triton.jit
    def vector_index(self, major: Value, minor: Value) -> Value:
        """Where in the buffer vector `minor` of row (or column) `major` lies."""
        index = self.start + tl.cast(major, tl.int64) * self.stride + minor
        if self.swizzle != 0:
            size: tl.constexpr = self.vector_size * ((self.buffer.dtype.element_ty.primitive_bitwidth + 7) // 8)
            byte = index * size
            index = (byte ^ ((byte & ((self.swizzle // 16 - 1) << 7)) >> 3)) // size
        return index

    @triton.jit
    def load_tile(self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
        pointers, inside = self._cells(row, col, rows, cols)
        return Tile.new(tl.load(pointers, inside, 0))

    @triton.jit
    def store_tile(self, row: Value, col: Value, tile: Value) -> None:
        pointers, inside = self._cells(row, col, tile.values.shape[0], tile.values.shape[1])
        tl.store(pointers, tile.values.to(self.buffer.dtype.element_ty), inside)

    @triton.jit
    def _cells(self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
        major = row + tl.arange(0, rows)[:, None]
        minor = col + tl.arange(0, cols)[None, :]
        if self.column_major:
            major, minor = minor, major
        index = self.vector_index(major, minor // self.vector_size)
        return self.buffer + index * self.vector_size + minor % self.vector_size, (index >= 0) & (index < self.length)
