"""A tile-shaped window on a flat buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rudnn_reference.components.layout import EveryPosition
from rudnn_reference.components.tile import Tile

_SWIZZLED_BITS = {0: 0, 32: 1, 64: 2, 128: 3}


@dataclass(frozen=True)
class StridedTile:
    """`vectors` is the buffer, one vector a row. Cells outside it read as 0 and are not written."""

    vectors: Tensor
    start: int
    stride: int
    column_major: bool
    swizzle: int

    @staticmethod
    def new(
        buffer: Tensor,
        length: int,
        start: int,
        stride: int,
        vector_size: int = 1,
        column_major: bool = False,
        swizzle: int = 0,
    ) -> StridedTile:
        """`length`, `start` and `stride` count vectors. `swizzle` is the mode's width in bytes, or 0 for none."""
        if swizzle not in _SWIZZLED_BITS:
            raise ValueError(f"swizzle must be 0, 32, 64 or 128, got {swizzle}")
        if vector_size * buffer.element_size() > 16:
            raise ValueError(f"a vector has up to 16 bytes, got {vector_size} of {buffer.dtype}")
        vectors = buffer.as_strided((length, vector_size), (vector_size, 1))
        return StridedTile(vectors, start, stride, column_major, swizzle)

    def vector_index(self, major: Any, minor: Any) -> Any:
        """Where in the buffer vector `minor` of row (or column) `major` lies."""
        size = self.vectors.shape[1] * self.vectors.element_size()
        byte = size * (self.start + major * self.stride + minor)
        return (byte ^ ((byte & ((2 ** _SWIZZLED_BITS[self.swizzle] - 1) << 7)) >> 3)) // size

    def load_tile(self, row: int, col: int, rows: int, cols: int) -> Tile:
        inside, scalars = self._cells(row, col, rows, cols)
        values = torch.zeros(rows, cols, dtype=self.vectors.dtype)
        values[inside] = self.vectors[scalars].cpu()
        return Tile.new(values)

    def store_tile(self, row: int, col: int, tile: Tile) -> None:
        inside, scalars = self._cells(row, col, *tile.values.shape)
        self.vectors[scalars] = tile.values.mid[inside].to(self.vectors)

    def _cells(self, row: int, col: int, rows: int, cols: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Which cells lie in the buffer; and for those, the vector and the place within it."""
        cell, width = EveryPosition.new(rows, cols), self.vectors.shape[1]
        major, minor = (col + cell.col, row + cell.row) if self.column_major else (row + cell.row, col + cell.col)
        index = self.vector_index(major, minor // width)
        inside = (index >= 0) & (index < len(self.vectors))
        return inside, (index[inside], minor[inside] % width)
