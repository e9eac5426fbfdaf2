"""Which tiles of queries a program takes, and which tiles of keys each visits. Every warp works this out alike."""

import triton
import triton.language as tl

from rudnn._ops.attention.sequence import Sequence
from rudnn._ops.attention.tiling import Tiling, query_tile
from rudnn._ops.attention.visibility import Visibility
from rudnn._ops.attention.walks import RangeWalk
from rudnn.runtime import Component, Value


class Task(Component):
    """One tile of queries. It takes its edge tiles first, so that only those and the first step need a mask."""

    sequence: Sequence
    head: Value
    row: Value
    visibility: Visibility
    walk: RangeWalk

    @triton.jit
    def steps(self) -> Value:
        """At least one, which the mask hides wholly if the queries see nothing."""
        return tl.maximum(self.walk.count(True) + self.walk.count(False), 1)

    @triton.jit
    def col(self, step: Value) -> Value:
        edges = self.walk.count(True)
        at_edge, _ = self.walk.tile(step, True)
        inside, _ = self.walk.tile(step - edges, False)
        return tl.where(step < edges, at_edge, inside)


class Schedule(Component):
    """A program stays on its multiprocessor, and takes one task in each round."""

    sequence: Sequence  # of any batch item, as all have the same lengths
    slots: Value  # the tiles of queries in the whole call
    row_tiles: Value
    heads: Value
    band: Value
    tiling: Tiling

    @triton.jit
    def rounds(self) -> Value:
        return tl.cdiv(self.slots - tl.program_id(0), tl.num_programs(0))

    @triton.jit
    def task(self, round: Value) -> Value:
        slot = balanced(round, tl.program_id(0), tl.num_programs(0), self.slots, self.band * self.row_tiles)
        batch, head, tile = query_tile(slot, self.slots, self.row_tiles, self.heads, self.band)
        sequence = self.sequence.replace(batch=batch)
        visibility = Visibility.new(None, sequence, head, self.tiling)
        walk = visibility.walk(None, batch, head, tile, over_keys=True)
        return Task(sequence, head, tile * self.tiling.rows, visibility, walk)


@triton.jit
def balanced(round: Value, program: Value, programs: Value, slots: Value, band_slots: Value) -> Value:
    """A task's slot in the order of tiles, in which each band goes from its longest causal tiles to its shortest.

    Tiles from the two ends of a band make pairs of equal work, and in each two rounds a program takes one pair.
    The pairs that are left for the last rounds are split over the programs.
    """
    first, offset = (round >> 1) * 2 * programs, (round & 1) * programs + program
    pairs = tl.minimum(programs, tl.cdiv(slots - first, 2))
    paired = first + tl.where(offset < pairs, 2 * offset, 2 * (offset - pairs) + 1)
    start = paired // band_slots * band_slots
    last = start + tl.minimum(band_slots, slots - start) - 1
    inward = (paired - start) // 2
    return tl.where((paired - start) % 2 == 0, start + inward, last - inward)
