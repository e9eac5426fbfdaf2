"""Which cells of a tile each lane of a plane holds."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rudnn.runtime import Component, Constant, Value

_ROWS_PER_LANE = {"contiguous": 1, "split_rows": 2}


@dataclass(frozen=True)
class MaskLayout(Constant):
    """Maps a lane's local position to its position in a rows × cols tile.

    Without `inner` it is the Unit layout: the identity. With "contiguous" or "split_rows" it is a WhiteboxFragment
    over `plane` lanes, which is refused unless it covers the tile exactly once.
    """

    rows: int
    cols: int
    inner: str | None = None
    plane: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.rows, self.cols, self.plane) < 1:
            raise ValueError(f"rows, cols and plane must be positive, got {self.rows}, {self.cols} and {self.plane}")
        if self.inner is None:
            return
        if self.inner not in _ROWS_PER_LANE:
            raise ValueError(f"inner must be None, 'contiguous' or 'split_rows', got {self.inner!r}")
        if self.rows * self.cols % (self.plane * _ROWS_PER_LANE[self.inner]):
            raise ValueError(f"{self.plane} {self.inner} lanes cannot share a {self.rows} × {self.cols} tile evenly")
        if self.cols % self.lane_cols or self.plane % (self.cols // self.lane_cols):
            raise ValueError(f"{self.plane} lanes of {self.lane_cols} columns do not fill whole rows of {self.cols}")

    @property
    def lane_rows(self) -> int:
        return self.rows if self.inner is None else _ROWS_PER_LANE[self.inner]

    @property
    def lane_cols(self) -> int:
        return self.cols if self.inner is None else self.rows * self.cols // self.plane // self.lane_rows

    @triton.jit
    def absolute_pos(self, local_pos: Value, lane: Value = 0) -> Value:
        row = local_pos[0]
        col = local_pos[1]
        if self.inner is not None:
            lanes_per_row: tl.constexpr = self.cols // self.lane_cols
            row = row * (self.plane // lanes_per_row) + lane // lanes_per_row
            col = col + self.lane_cols * (lane % lanes_per_row)
        return row, col


class EveryPosition(Component):
    """All positions of a tile at once, in order, so that a mask can answer with its data instead of gathering it."""

    row: Value
    col: Value
    transposed: bool  # rows run along the second axis

    def __getitem__(self, axis: int) -> Value:
        return (self.row, self.col)[axis]

    @staticmethod
    @triton.jit
    def new(rows: tl.constexpr, cols: tl.constexpr, transposed: tl.constexpr = False) -> Value:
        if transposed:
            return EveryPosition(tl.arange(0, rows)[None, :], tl.arange(0, cols)[:, None], True)
        else:
            return EveryPosition(tl.arange(0, rows)[:, None], tl.arange(0, cols)[None, :], False)
