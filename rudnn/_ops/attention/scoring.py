"""From q·k to a score: scale, softcap, bias and ALiBi; and which weights dropout keeps."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from rudnn._ops.attention.sequence import Sequence
from rudnn.components import EveryPosition, LogicalTileMask, TensorView, Tile
from rudnn.runtime import Component, Value

_ROUNDS = tl.constexpr(7)  # the fewest with which Philox 4×32 passes BigCrush


class ScoreNumbers(NamedTuple):
    """The kernel argument with a call's numbers."""

    scale: Value
    softcap: Value
    scale_over_softcap: Value
    seed: Value
    last_dropped: Value  # of the 31-bit random numbers
    keep_scale: Value  # 1 / (1 − p)


class Scoring(Component):
    """Made for one head, whose bias and slopes are matrices. `at` narrows them to a tile, which can then be scored."""

    scale: Value
    unit: Value  # the factor that `scores` leaves to the softmax
    softcap: Value
    scale_over_softcap: Value
    bias: Value
    slopes: Value
    positions: LogicalTileMask
    folds_scale: bool
    transposed: bool

    @staticmethod
    @triton.jit
    def new(
        numbers: Value,
        bias: Value,
        bias_map: Value,
        slopes: Value,
        positions: LogicalTileMask,
        sequence: Sequence,
        head: Value,
        tiling: tl.constexpr,
    ) -> Value:
        return Scoring(
            scale=numbers.scale,
            unit=numbers.scale if tiling.folds_scale else 1.0,
            softcap=numbers.softcap,
            scale_over_softcap=numbers.scale_over_softcap,
            bias=None if bias is None else sequence.query_rows(TensorView.new(bias, bias_map), head, tiling.group),
            slopes=None if slopes is None else sequence.query_rows(TensorView.new(slopes), head, tiling.group),
            positions=positions,
            folds_scale=tiling.folds_scale,
            transposed=False,
        )

    @triton.jit
    def at(self, row: Value, col: Value, transposed: tl.constexpr = False) -> Value:
        """The scoring of one tile, with its bias loaded. With `transposed`, the tile has the keys as its rows.

        Call it before the product: Triton lays the softmax out like the later of the two, and the load's is slow.
        """
        layout: tl.constexpr = self.positions.config.layout
        moved = self.replace(positions=self.positions.update((row, col)), transposed=transposed)
        if self.bias is not None:
            bias = self.bias.load_tile(row, col, layout.rows, layout.cols)
            moved = moved.replace(bias=bias.transposed() if transposed else bias)
        if self.slopes is not None:
            moved = moved.replace(slopes=self.slopes.load_rowwise(row, 0, layout.rows))
        return moved

    @triton.jit
    def cells(self) -> Value:
        return EveryPosition.new(self.positions.config.layout.rows, self.positions.config.layout.cols, self.transposed)

    @triton.jit
    def scores(self, products: Tile) -> Value:
        values = products.values
        factor = self.scale
        if self.softcap is not None:
            values = self._squashed(products)
            factor = self.softcap
        if self.bias is not None:
            values = tl.fma(values, factor, self.bias.values.to(tl.float32))
        elif not self.folds_scale:
            values *= factor
        if self.slopes is not None:
            local = self.cells()
            position = self.positions.key_position(self.positions.query(local.row)) - self.positions.origin_col
            distance = tl.abs(position.to(tl.float32) - local.col.to(tl.float32))
            values = tl.fma(distance, -spread(self.slopes, self.transposed).to(tl.float32), values)
        return products.replace(values=values)

    @triton.jit
    def product_gradients(self, products: Tile, score_gradients: Value) -> Value:
        """The chain rule through `scores`, except for the scale."""
        if self.softcap is not None:
            squashed = self._squashed(products)
            # A hidden product may be anything, NaN too.
            score_gradients = tl.where(score_gradients == 0, 0.0, score_gradients * tl.fma(-squashed, squashed, 1.0))
        return products.replace(values=score_gradients)

    @triton.jit
    def _squashed(self, products: Tile) -> Value:
        return libdevice.tanh(products.values * self.scale_over_softcap)


@triton.jit
def spread(by_query: Value, transposed: tl.constexpr) -> Value:
    """A RowWise of queries, shaped to broadcast along the keys."""
    return by_query.values[None, :] if transposed else by_query.values[:, None]


@triton.jit
def dropout_keeps(numbers: Value, batch: Value, head: Value, row: Value, col: Value, tiling: tl.constexpr) -> Value:
    """Philox counts by (key / 4, query, head, batch), so every plan and both passes see the same pattern."""
    rows = row + tl.arange(0, tiling.rows)[:, None]
    quads = col // 4 + tl.arange(0, tiling.cols // 4)[None, :]
    quads, rows = tl.broadcast(quads, rows)
    query, heads = rows // tiling.group, head + rows % tiling.group
    first, second, third, fourth = tl.philox(tl.load(numbers.seed), quads, query, heads, batch + 0 * rows, _ROUNDS)
    random = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    return (random >> 1).to(tl.int32) > numbers.last_dropped
