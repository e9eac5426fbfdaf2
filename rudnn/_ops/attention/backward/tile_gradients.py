"""The arithmetic that the backward kernels share: from a tile of products to its weights and score gradients."""

import triton
import triton.language as tl

from rudnn._ops.attention.scoring import Scoring, spread
from rudnn.components import RowWise, TensorOutput, TensorView, Tile
from rudnn.components.softmax import LOG2_E, NOTHING
from rudnn.runtime import Component, Value

# What `attention_backward_rows` notes of each row, by column. A weight is exp(score − SHIFT) · 2^LOG2_SHARE, and its
# score's gradient is weight · (the weight's gradient − DELTA).
SHIFT = tl.constexpr(0)
LOG2_SHARE = tl.constexpr(1)
DELTA = tl.constexpr(2)
SINK_GRADIENT = tl.constexpr(3)


class RowTerms(Component):
    """The terms of one tile of queries. Each is loaded where it is used, because transposed it takes many registers."""

    matrix: Value  # its descriptor, if any, is of the transposed matrix
    row: Value
    rows: int
    inside: bool
    transposed: bool  # the tiles of scores have keys as their rows

    @triton.jit
    def load(self, column: tl.constexpr) -> Value:
        if self.matrix.descriptor is None:
            return spread(self.matrix.load_rowwise(self.row, column, self.rows, self.inside), self.transposed)
        else:
            return self.matrix.load_tile(column, self.row, 1, self.rows).values


class Weights(Component):
    """One tile of the forward pass's normalised weights, recomputed."""

    tile: Tile
    terms: RowTerms
    keeps: Value  # None without dropout
    may_hide: bool

    @staticmethod
    @triton.jit
    def recompute(products: Tile, terms: RowTerms, scoring: Scoring, mask: Value, keeps: Value) -> Value:
        scores = scoring.scores(products).values
        if mask is not None:
            scores = tl.where(mask.should_mask(scoring.cells()), NOTHING, scores)
        return Weights(
            tile=products.replace(values=_weights(scores - terms.load(SHIFT), scoring.unit, terms.load(LOG2_SHARE))),
            terms=terms,
            keeps=tl.trans(keeps) if terms.transposed and keeps is not None else keeps,
            may_hide=mask is not None or scoring.bias is not None,
        )

    @triton.jit
    def kept(self) -> Value:
        """After dropout, but without its scale."""
        return self.tile if self.keeps is None else self.tile.replace(values=tl.where(self.keeps, self.tile.values, 0))

    @triton.jit
    def score_gradients(self, weight_gradients: Tile, keep_scale: Value) -> Value:
        pulls = weight_gradients.values
        if self.keeps is not None:
            pulls = tl.where(self.keeps, pulls * keep_scale, 0.0)
        gradients = self.tile.values * (pulls - self.terms.load(DELTA))
        if self.may_hide:
            gradients = tl.where(self.tile.values == 0, 0.0, gradients)  # a hidden value may overflow its product
        return gradients


@triton.jit
def _weights(shifted_scores: Value, unit: Value, log2_share: Value) -> Value:
    # A huge score may come out an ulp above the forward pass's maximum, which must not overflow.
    return tl.exp2(tl.minimum(tl.fma(shifted_scores, unit * LOG2_E, log2_share), 0.0, tl.PropagateNan.ALL))


@triton.jit
def attention_backward_rows(
    out: Value,
    grad_out: Value,
    states: Value,
    row_terms: Value,
    grad_lse: Value,
    sinks: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
) -> None:
    """Write each row's terms and, with `sinks`, its share of their gradient."""
    outputs = TensorView.new(out)
    row_tiles = tl.cdiv(outputs.shape(2), rows)
    matrix = tl.program_id(0) // row_tiles
    index = (matrix // outputs.shape(1), matrix % outputs.shape(1))
    row = tl.program_id(0) % row_tiles * rows

    upstream = TensorView.new(grad_out).matrix(index).load_tile(row, 0, rows, cols).to(tl.float32)
    delta = upstream.mul(outputs.matrix(index).load_tile(row, 0, rows, cols)).row_sum().values
    if grad_lse is not None:
        delta -= TensorView.new(grad_lse).matrix(index).load_rowwise(row, 0, rows).values
    saved = TensorView.new(states).matrix(index)
    maximum, total = saved.load_rowwise(row, 0, rows).values, saved.load_rowwise(row, 1, rows).values
    empty = total == 0
    shift = tl.where(empty, 0.0, maximum)
    log2_share = -tl.log2(tl.where(empty, 1.0, total))
    delta = tl.where(empty, 0.0, delta)

    terms = TensorOutput.new(row_terms).matrix(index)
    terms.store_rowwise(row, SHIFT, RowWise(shift))
    terms.store_rowwise(row, LOG2_SHARE, RowWise(log2_share))
    terms.store_rowwise(row, DELTA, RowWise(delta))
    if sinks is not None:
        weight = _weights(tl.load(sinks + index[1]).to(tl.float32) - shift, 1.0, log2_share)
        terms.store_rowwise(row, SINK_GRADIENT, RowWise(-weight * delta))
