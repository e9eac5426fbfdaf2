"""Which cells of a tile each lane of a plane holds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Position = tuple[Any, Any]  # (row, col): integers, or integer tensors that broadcast together


class EveryPosition(NamedTuple):
    """All positions of a tile at once. They are the tile's own, so no layout moves them."""

    row: Tensor
    col: Tensor

    @staticmethod
    def new(rows: int, cols: int, transposed: bool = False) -> "EveryPosition":
        row, col = torch.meshgrid(torch.arange(rows), torch.arange(cols), indexing="ij")
        return EveryPosition(row.T, col.T) if transposed else EveryPosition(row, col)


@dataclass(frozen=True)
class MaskLayout:
    """Without `inner`, the Unit layout. With "contiguous" or "split_rows", a WhiteboxFragment over `plane` lanes."""

    rows: int
    cols: int
    inner: str | None = None
    plane: int = 32

    def __post_init__(self) -> None:
        if self.rows < 1 or self.cols < 1 or self.plane < 1:
            raise ValueError(f"a layout needs at least one row, column and lane, got {self}")
        if self.inner not in (None, "contiguous", "split_rows"):
            raise ValueError(f"inner must be None, 'contiguous' or 'split_rows', got {self.inner!r}")
        if self.inner is None:
            return
        cells, left_over = divmod(self.rows * self.cols, self.plane)
        if left_over:
            raise ValueError(f"{self.plane} lanes do not divide a tile of {self.rows} × {self.cols}")
        if self.inner == "split_rows" and cells % 2:
            raise ValueError(f"split_rows needs an even number of cells in a lane, got {cells}")
        if self.cols % self.lane_cols:
            raise ValueError(f"a lane's {self.lane_cols} columns do not divide the tile's {self.cols}")
        if self.plane % self._lanes_per_row:
            raise ValueError(f"the {self._lanes_per_row} lanes of a row do not divide the plane's {self.plane}")

    @property
    def lane_rows(self) -> int:
        return {None: self.rows, "contiguous": 1, "split_rows": 2}[self.inner]

    @property
    def lane_cols(self) -> int:
        return self.cols if self.inner is None else self.rows * self.cols // (self.plane * self.lane_rows)

    @property
    def _lanes_per_row(self) -> int:
        return self.cols // self.lane_cols

    def absolute_pos(self, local_pos: Position, lane: Any = 0) -> Position:
        if self.inner is None or isinstance(local_pos, EveryPosition):
            return local_pos
        row, col = local_pos
        sharing = self._lanes_per_row
        return row * (self.plane // sharing) + lane // sharing, self.lane_cols * (lane % sharing) + col
