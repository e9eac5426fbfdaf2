"""One matrix of a tensor, as tiles. It knows each cell's index in the tensor, and nothing of strides."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rudnn_reference.components.softmax import RowWise
from rudnn_reference.components.tile import Tile


@dataclass(frozen=True)
class MatrixView:
    """`cells[row, col]` is an index into `tensor`. Cells past the edges read as 0 and are not written."""

    tensor: Tensor
    cells: Tensor
    writable: bool

    @property
    def rows(self) -> int:
        return self.cells.shape[0]

    @property
    def cols(self) -> int:
        return self.cells.shape[1]

    def cut_rows(self, first: int, count: int) -> MatrixView:
        """Only `count` rows from `first`, such as one packed sequence. They must lie within the matrix."""
        return replace(self, cells=self.cells.narrow(0, first, count))

    def cut_cols(self, first: int, count: int | None = None) -> MatrixView:
        """The columns from `first` on, or only `count` of them."""
        return replace(self, cells=self.cells[:, first:] if count is None else self.cells.narrow(1, first, count))

    def load_tile(self, row: int, col: int, rows: int, cols: int, inside: bool = False) -> Tile:
        """`inside` promises that all the tile's rows exist."""
        if inside and row + rows > self.rows:
            raise IndexError(f"rows {row} to {row + rows - 1} are not inside a matrix of {self.rows}")
        found = self.tensor[self._index(row, col, rows, cols)]
        values = torch.zeros(rows, cols, dtype=self.tensor.dtype)
        values[: found.shape[0], : found.shape[1]] = found
        return Tile.new(values)

    def store_tile(self, row: int, col: int, tile: Tile) -> None:
        if not self.writable:
            raise TypeError("only a TensorOutput can be written")
        index = self._index(row, col, *tile.values.shape)
        rows, cols = index[0].shape
        self.tensor[index] = tile.values.mid[:rows, :cols].to(self.tensor)

    def load_rowwise(self, row: int, col: int, rows: int, inside: bool = False) -> RowWise:
        """Part of one column."""
        return RowWise(self.load_tile(row, col, rows, 1, inside).values[:, 0])

    def store_rowwise(self, row: int, col: int, rowwise: RowWise) -> None:
        self.store_tile(row, col, Tile.new(rowwise.values.mid[:, None]))

    def _index(self, row: int, col: int, rows: int, cols: int) -> tuple[Tensor, ...]:
        if row < 0 or col < 0:
            raise IndexError(f"a tile cannot start at ({row}, {col})")
        return self.cells[row : row + rows, col : col + cols].unbind(-1)
