"""Which scores of a tile are hidden. Here True means hidden, the opposite of torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rudnn_reference.components.layout import MaskLayout, Position
from rudnn_reference.components.strided import StridedTile
from rudnn_reference.components.tile import Tile

Ranges = tuple[int, int, int, int]


@dataclass(frozen=True)
class MaskConfig:
    """`window` keeps (left, right) keys beside a query's own position. A query takes `rows_per_query` rows."""

    layout: MaskLayout
    causal: bool = False
    materialized: bool = False
    window: tuple[int | None, int | None] = (None, None)
    align: str = "upper_left"
    rows_per_query: int = 1

    def __post_init__(self) -> None:
        if self.align not in ("upper_left", "lower_right"):
            raise ValueError(f"align must be 'upper_left' or 'lower_right', got {self.align!r}")
        if len(self.window) != 2 or min(side or 0 for side in self.window) < 0:
            raise ValueError(f"window must be (left, right), each None or at least 0, got {self.window}")


class MaskTile:
    """A mask for one tile at a time: a `LogicalTileMask` or a `MaterializedTileMask`."""

    @staticmethod
    def new(out_of_bounds: tuple[int, int] | None, config: MaskConfig) -> Any:
        """A mask at origin (0, 0), whose data hides nothing yet. `out_of_bounds` is the matrix's (rows, cols)."""
        if out_of_bounds is None and config.align == "lower_right":
            raise ValueError("lower_right alignment needs out_of_bounds")
        logical = LogicalTileMask(config, out_of_bounds)
        if not config.materialized:
            return logical
        return MaterializedTileMask(logical, Tile.zeros(config.layout.rows, config.layout.cols, torch.bool))


@dataclass(frozen=True)
class LogicalTileMask(MaskTile):
    """Hides by position alone."""

    config: MaskConfig
    out_of_bounds: tuple[int, int] | None
    origin: tuple[int, int] = (0, 0)

    def update(self, new_origin: tuple[int, int], tile: Tile | StridedTile | None = None) -> LogicalTileMask:
        return replace(self, origin=new_origin)

    def query(self, row: Any) -> Any:
        """The query that a row of this tile belongs to."""
        return (self.origin[0] + row) // self.config.rows_per_query

    def key_position(self, query: Any) -> Any:
        """Where among the keys a query sits."""
        if self.config.align == "upper_left":
            return query
        rows, cols = self._size()
        return query + cols - rows

    def should_mask(self, local_pos: Position, lane: Any = 0) -> Tensor:
        row, col = self.config.layout.absolute_pos(local_pos, lane)
        return self._hides(torch.as_tensor(self.query(row)), torch.as_tensor(self.origin[1] + col))

    def visible_cols(self) -> Ranges:
        """For this tile's rows within bounds: (start, end) of the columns that any sees, then of those that all see."""
        rows, cols = self._size()
        queries = self.query(torch.arange(self.config.layout.rows))
        return _ranges(~self._hides(queries[queries < rows, None], torch.arange(cols)))

    def visible_rows(self) -> Ranges:
        """For this tile's columns within bounds: (start, end) of the queries that see any, then of those seeing all."""
        rows, cols = self._size()
        keys = self.origin[1] + torch.arange(self.config.layout.cols)
        return _ranges(~self._hides(torch.arange(rows), keys[keys < cols, None]))

    def _hides(self, query: Tensor, key: Tensor) -> Tensor:
        ahead = key.long() - self.key_position(query)
        left, right = self.config.window
        hidden = (ahead > 0) & self.config.causal
        if left is not None:
            hidden |= ahead < -left
        if right is not None:
            hidden |= ahead > right
        if self.out_of_bounds is not None:
            hidden |= (query >= self.out_of_bounds[0]) | (key >= self.out_of_bounds[1])
        return hidden

    def _size(self) -> tuple[int, int]:
        if self.out_of_bounds is None:
            raise ValueError("this needs a mask that was made with out_of_bounds")
        return self.out_of_bounds


@dataclass(frozen=True)
class MaterializedTileMask(MaskTile):
    """Hides what its logical part hides, and where its tile of data is nonzero."""

    logical: LogicalTileMask
    tile: Tile

    def update(self, new_origin: tuple[int, int], tile: Tile | StridedTile | None = None) -> MaterializedTileMask:
        moved = replace(self, logical=self.logical.update(new_origin))
        return moved if tile is None else moved.update_tile(tile)

    def update_tile(self, tile: Tile | StridedTile) -> MaterializedTileMask:
        """New data at the same origin: a `Tile`, or a `StridedTile` that is read from its first cell."""
        if isinstance(tile, StridedTile):
            tile = tile.load_tile(0, 0, self.logical.config.layout.rows, self.logical.config.layout.cols)
        return replace(self, tile=tile)

    def should_mask(self, local_pos: Position, lane: Any = 0) -> Tensor:
        by_data = self.tile.should_mask(self.logical.config.layout.absolute_pos(local_pos, lane))
        return self.logical.should_mask(local_pos, lane) | by_data


def _ranges(seen: Tensor) -> Ranges:
    """The spans of the columns in which any row is True, and in which all are. An empty span is (0, 0)."""

    def span(flags: Tensor) -> tuple[int, int]:
        found = flags.nonzero()
        return (int(found[0]), int(found[-1]) + 1) if len(found) and len(seen) else (0, 0)

    return *span(seen.any(0)), *span(seen.all(0))
