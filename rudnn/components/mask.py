"""Which scores of a tile are hidden. Here True means hidden, the opposite of torch."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rudnn.components.layout import EveryPosition, MaskLayout
from rudnn.components.strided import StridedTile
from rudnn.components.tile import Tile
from rudnn.runtime import Component, Constant, Value

# Wider than any sequence, and small enough that positions stay within 32 bits.
UNBOUNDED = tl.constexpr(2**30)


@dataclass(frozen=True)
class MaskConfig(Constant):
    """The compile-time part of a mask. `window` keeps (left, right) keys beside a query's own position."""

    layout: MaskLayout
    causal: bool = False
    materialized: bool = False
    window: tuple[int | None, int | None] = (None, None)
    align: str = "upper_left"
    rows_per_query: int = 1  # more when the heads of a group share a tile

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.align not in ("upper_left", "lower_right"):
            raise ValueError(f"align must be 'upper_left' or 'lower_right', got {self.align!r}")
        if len(self.window) != 2 or any(side is not None and side < 0 for side in self.window):
            raise ValueError(f"window must be (left, right), each None or at least 0, got {self.window}")

    @property
    def left(self) -> int | None:
        return _reach(self.window[0])

    @property
    def right(self) -> int | None:
        return 0 if self.causal else _reach(self.window[1])


def _reach(side: int | None) -> int | None:
    return None if side is None or side >= UNBOUNDED.value else side


class MaskTile(Component):
    """A mask for one tile at a time: a `LogicalTileMask` or a `MaterializedTileMask`."""

    @staticmethod
    @triton.jit
    def new(out_of_bounds: Value, config: tl.constexpr) -> Value:
        """A mask at origin (0, 0). `out_of_bounds` is the matrix's (rows, cols), or None."""
        if out_of_bounds is None:
            tl.static_assert(config.align == "upper_left", "lower_right alignment needs out_of_bounds")
            logical = LogicalTileMask(config, 0, 0, UNBOUNDED, UNBOUNDED)
        else:
            logical = LogicalTileMask(config, 0, 0, out_of_bounds[0], out_of_bounds[1])
        logical = logical.update((0, 0))  # a run-time origin from the start, so that a loop can carry the mask
        if config.materialized:
            return MaterializedTileMask(logical, Tile.zeros(config.layout.rows, config.layout.cols, tl.int1))
        else:
            return logical


class LogicalTileMask(MaskTile):
    """Hides by position alone: causality, the window and the bounds."""

    config: MaskConfig
    origin_row: Value
    origin_col: Value
    rows: Value
    cols: Value

    @triton.jit
    def update(self, new_origin: Value, tile: Value = None) -> Value:
        return self.replace(origin_row=tl.cast(new_origin[0], tl.int32), origin_col=tl.cast(new_origin[1], tl.int32))

    @triton.jit
    def query(self, row: Value) -> Value:
        """The query that a row of this tile belongs to."""
        return (self.origin_row + row) // self.config.rows_per_query

    @triton.jit
    def key_position(self, query: Value) -> Value:
        """Where among the keys a query sits."""
        if self.config.align == "lower_right":
            query += self.cols - self.rows
        return query

    @triton.jit
    def should_mask(self, local_pos: Value, lane: Value = 0) -> Value:
        row, col = _in_tile(self.config.layout, local_pos, lane)
        # Limits are worked out along the tile's first axis, of which a thread holds little. That leaves one
        # comparison per cell and side.
        if isinstance(local_pos, EveryPosition) and local_pos.transposed and self.config.rows_per_query == 1:
            key = self.origin_col + col
            centre = key - self.key_position(0)
            return _outside(
                row, self.origin_row, centre, self.config.right, self.config.left, self.rows, key < self.cols
            )
        else:
            query = self.query(row)
            centre = self.key_position(query)
            return _outside(
                col, self.origin_col, centre, self.config.left, self.config.right, self.cols, query < self.rows
            )

    @triton.jit
    def visible_cols(self) -> Value:
        """For this tile's rows within bounds: (start, end) of the columns that any sees, then of those that all see."""
        first = self.key_position(self.query(0))
        last = self.key_position(tl.minimum(self.query(self.config.layout.rows - 1), self.rows - 1))
        return _band(first, last, self.config.left, self.config.right, self.cols)

    @triton.jit
    def visible_rows(self) -> Value:
        """For this tile's columns within bounds: (start, end) of the queries that see any, then of those seeing all."""
        offset = self.key_position(0)
        last = tl.minimum(self.origin_col + self.config.layout.cols, self.cols) - 1
        return _band(self.origin_col - offset, last - offset, self.config.right, self.config.left, self.rows)


class MaterializedTileMask(MaskTile):
    """Hides what its logical part hides, and where its tile of data is nonzero."""

    logical: LogicalTileMask
    tile: Tile

    @triton.jit
    def update(self, new_origin: Value, tile: Value = None) -> Value:
        moved = self.replace(logical=self.logical.update(new_origin))
        if tile is not None:
            moved = moved.update_tile(tile)
        return moved

    @triton.jit
    def update_tile(self, tile: Value) -> Value:
        """New data at the same origin: a `Tile`, or a `StridedTile` that is read from its first cell."""
        if isinstance(tile, StridedTile):
            return self.replace(tile=self.tile.load_mask_from_strided_tile(tile))
        else:
            return self.replace(tile=self.tile.replace(values=tile.values != 0))

    @triton.jit
    def should_mask(self, local_pos: Value, lane: Value = 0) -> Value:
        if isinstance(local_pos, EveryPosition):
            by_data = self.tile.should_mask(local_pos)
        else:
            by_data = self.tile.should_mask(self.logical.config.layout.absolute_pos(local_pos, lane))
        return self.logical.should_mask(local_pos, lane) | by_data


@triton.jit
def _in_tile(layout: Value, local_pos: Value, lane: Value) -> Value:
    if isinstance(local_pos, EveryPosition):
        return local_pos.row, local_pos.col
    else:
        return layout.absolute_pos(local_pos, lane)


@triton.jit
def _outside(
    local: Value, origin: Value, centre: Value, before: tl.constexpr, after: tl.constexpr, size: Value, exists: Value
) -> Value:
    """Whether origin + local misses [centre − before, centre + after] or [0, size); always, unless `exists`."""
    last = size - 1
    if after is not None:
        last = tl.minimum(last, centre + after)
    outside = local > tl.where(exists, last, -1) - origin
    if before is not None:
        outside |= local < tl.maximum(centre - before, 0) - origin
    return outside


@triton.jit
def _band(first: Value, last: Value, before: tl.constexpr, after: tl.constexpr, size: Value) -> Value:
    """Within [0, size): the union and the intersection of [p − before, p + after] for p from `first` to `last`."""
    any_start, all_start = 0, 0
    any_end, all_end = size, size
    if before is not None:
        any_start = tl.minimum(tl.maximum(first - before, 0), size)
        all_start = tl.minimum(tl.maximum(last - before, 0), size)
    if after is not None:
        any_end = tl.minimum(tl.maximum(last + after + 1, 0), size)
        all_end = tl.minimum(tl.maximum(first + after + 1, 0), size)
    return any_start, tl.where(first <= last, any_end, 0), all_start, tl.where(first <= last, all_end, 0)
