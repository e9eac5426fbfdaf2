"""Which keys one head's queries see: the logical mask, any mask data, and the walk that follows from them."""

import triton
import triton.language as tl

from rudnn._ops.attention.prepared import unpack_hidden
from rudnn._ops.attention.sequence import Sequence
from rudnn._ops.attention.walks import ListWalk, RangeWalk
from rudnn._ops.torch_masks import load_hidden
from rudnn.components import LogicalTileMask, MaskTile, TensorMask, TensorView
from rudnn.runtime import Component, Value


class Visibility(Component):
    mask: MaskTile
    logical: LogicalTileMask  # the mask, or its logical part
    data: Value  # a matrix of booleans or of a prepared mask's bits, or None

    @staticmethod
    @triton.jit
    def new(data: Value, sequence: Sequence, head: Value, tiling: tl.constexpr) -> Value:
        mask = MaskTile.new((sequence.queries, sequence.keys), tiling.mask)
        if data is None:
            return Visibility(mask, mask, None)
        else:
            return Visibility(mask, mask.logical, sequence.query_rows(TensorMask.new(data), head, tiling.group))

    @triton.jit
    def walk(self, lists: Value, batch: Value, head: Value, own_tile: Value, over_keys: tl.constexpr) -> Value:
        """Across the keys of query tile `own_tile`, or across the queries of that key tile."""
        layout: tl.constexpr = self.logical.config.layout
        if lists is not None:
            entries = TensorView.new(lists).matrix((batch, head)).cut_rows(own_tile, 1)
            return ListWalk(entries, layout.cols if over_keys else layout.rows)
        else:
            moved = self.logical.update((own_tile * layout.rows, 0) if over_keys else (0, own_tile * layout.cols))
            walk = RangeWalk.new(moved, over_keys)
            return walk if self.data is None else walk.without_interior()

    @triton.jit
    def in_window(self, keyed: Value) -> Value:
        """K or V with zeros for the keys behind every query's window: a weight of 0 would not cancel a NaN there."""
        config: tl.constexpr = self.logical.config
        if config.left is not None and config.align == "lower_right":
            return keyed.replace(first_row=self.logical.key_position(0) - config.left)
        else:
            return keyed

    @triton.jit
    def mask_at(self, row: Value, col: Value, partial: Value) -> Value:
        """The mask of one tile. A prepared mask's data is loaded only if `partial`."""
        layout: tl.constexpr = self.logical.config.layout
        if self.data is None:
            return self.mask.update((row, col))
        elif self.data.base.dtype.element_ty == tl.int32:
            bits = self.data.replace(rows=tl.where(partial, self.data.rows, 0))
            return self.mask.update((row, col), unpack_hidden(bits, row, col, layout.rows, layout.cols))
        else:
            return self.mask.update((row, col), load_hidden(self.data, row, col, layout.rows, layout.cols))
