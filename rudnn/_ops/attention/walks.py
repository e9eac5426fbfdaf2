"""The tiles that a program visits: interior ones are wholly visible, and edge ones need a mask."""

import triton
import triton.language as tl

from rudnn._ops.attention.prepared import BLOCK, SOME_HIDDEN, SOME_KEPT
from rudnn._ops.attention.sequence import Sequence
from rudnn.components import LogicalTileMask, MaskTile, TensorOutput, TensorView
from rudnn.runtime import Component, Value

LIST_HEADER = tl.constexpr(2)  # a list starts with its counts of interior and of edge tiles
_TILES_PER_STEP = tl.constexpr(128)


class RangeWalk(Component):
    """A run of interior tiles with edge tiles on either side. Its fields count tiles."""

    first: Value
    interior_first: Value
    interior_count: Value
    end: Value
    size: int

    @staticmethod
    @triton.jit
    def new(mask: LogicalTileMask, over_keys: tl.constexpr) -> Value:
        """Across the keys of the mask's rows, or across the queries of its columns."""
        size: tl.constexpr = mask.config.layout.cols if over_keys else mask.config.layout.rows
        any_start, any_end, all_start, all_end = mask.visible_cols() if over_keys else mask.visible_rows()
        first = any_start // size
        end = tl.where(any_start < any_end, tl.cdiv(any_end, size), first)
        interior_first = tl.minimum(tl.cdiv(all_start, size), end)
        return RangeWalk(first, interior_first, tl.maximum(all_end // size - interior_first, 0), end, size)

    @triton.jit
    def without_interior(self) -> Value:
        return self.replace(interior_count=0)

    @triton.jit
    def count(self, edge: tl.constexpr) -> Value:
        return self.end - self.first - self.interior_count if edge else self.interior_count

    @triton.jit
    def tile(self, step: Value, edge: tl.constexpr) -> Value:
        """Where the tile starts, and whether mask data may hide any of it."""
        if edge:
            index = self.first + step
            return tl.where(index < self.interior_first, index, index + self.interior_count) * self.size, True
        else:
            return (self.interior_first + step) * self.size, False


class ListWalk(Component):
    """The tiles that `list_tiles` found: interior ones from the list's front, edge ones from its back."""

    entries: Value  # a matrix of one row
    size: int

    @triton.jit
    def count(self, edge: tl.constexpr) -> Value:
        return tl.load(self.entries.base + edge)

    @triton.jit
    def tile(self, step: Value, edge: tl.constexpr) -> Value:
        entry = tl.load(self.entries.base + (self.entries.cols - 1 - step if edge else LIST_HEADER + step))
        return (entry >> 1) * self.size, (entry & 1) != 0


@triton.jit
def list_tiles(blocks: Value, lists: Value, lengths: Value, config: tl.constexpr, over_keys: tl.constexpr) -> None:
    """Class the tiles of one walk by a prepared mask's blocks and the logical mask. An entry is 2 · tile + partial.

    `blocks` has the walk's direction as its last axis.
    """
    output = TensorOutput.new(lists)
    own_tile = tl.program_id(0) % output.shape(2)
    matrix = tl.program_id(0) // output.shape(2)
    index = (matrix // output.shape(1), matrix % output.shape(1))
    entries = output.matrix(index).cut_rows(own_tile, 1)
    summary = TensorView.new(blocks).matrix(index)

    sequence = Sequence.new(lengths, None, index[0])
    mask = MaskTile.new((sequence.queries, sequence.keys), config)
    if over_keys:
        mask = mask.update((own_tile * config.layout.rows, 0))
        own_first, own_last = mask.query(0), mask.query(config.layout.rows - 1)
    else:
        own_first = own_tile * config.layout.cols
        own_last = own_first + config.layout.cols - 1
        mask = mask.update((0, own_first))
    walk = RangeWalk.new(mask, over_keys)

    blocks_per_tile: tl.constexpr = walk.size // BLOCK
    interior_count, edge_count = 0 * own_tile, 0 * own_tile
    for start in range(walk.first, walk.end, _TILES_PER_STEP):
        flags = tl.zeros((1, _TILES_PER_STEP * blocks_per_tile), tl.int32)
        for block_row in range(own_first // BLOCK, own_last // BLOCK + 1):
            flags |= summary.load_tile(block_row, start * blocks_per_tile, 1, flags.shape[1]).values
        flags = tl.reshape(flags, (_TILES_PER_STEP, blocks_per_tile))
        tiles = start + tl.arange(0, _TILES_PER_STEP)
        visited = (tl.max(flags & SOME_KEPT, 1) != 0) & (tiles < walk.end)
        partial = tl.max(flags & SOME_HIDDEN, 1) != 0
        inside = (tiles >= walk.interior_first) & (tiles < walk.interior_first + walk.interior_count)
        interior = (visited & inside & ~partial).to(tl.int32)
        edge = visited.to(tl.int32) - interior
        front = LIST_HEADER + interior_count + tl.cumsum(interior) - 1
        back = entries.cols - edge_count - tl.cumsum(edge)
        tl.store(entries.base + tl.where(interior != 0, front, back), 2 * tiles + partial, visited)
        interior_count += tl.sum(interior)
        edge_count += tl.sum(edge)
    tl.store(entries.base, interior_count)
    tl.store(entries.base + 1, edge_count)
