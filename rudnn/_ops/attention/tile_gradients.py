"""The arithmetic that the backward kernels share: from a tile of products to its weights and score gradients."""

import triton
import triton.language as tl

from rudnn._ops.attention.scoring import Scoring, spread
from rudnn._runtime import Component, Value
from rudnn.components import RowWise, TensorOutput, TensorValue, Tile
from rudnn.components.layout import EveryPosition
from rudnn.components.softmax import LOG2_E, NOTHING


class RowTerms(Component):
    """A weight is exp(score − shift) / total, and its score's gradient is weight · (the weight's gradient − delta)."""

    shift: RowWise
    log2_total: RowWise
    delta: RowWise

    @staticmethod
    @triton.jit
    def load(terms: Value, row: Value, rows: tl.constexpr, inside: tl.constexpr = False) -> Value:
        shift = terms.load_rowwise(row, 0, rows, inside)
        return RowTerms(shift, terms.load_rowwise(row, 1, rows, inside), terms.load_rowwise(row, 2, rows, inside))

    @triton.jit
    def weights(self, scores: Value, unit: Value, transposed: tl.constexpr) -> Value:
        exponents = tl.fma(scores - spread(self.shift, transposed), unit * LOG2_E, -spread(self.log2_total, transposed))
        # A huge score may come out an ulp above the forward pass's maximum, which must not overflow.
        return tl.exp2(tl.minimum(exponents, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def tile_gradients(
    products: Tile,
    weight_gradients: Tile,
    terms: RowTerms,
    scoring: Scoring,
    mask: Value,
    keeps: Value,
    keep_scale: Value,
    row: Value,
    col: Value,
    transposed: tl.constexpr,
) -> Value:
    """The weights that dropout keeps (not rescaled) and the scores' gradients. `mask` and `keeps` may be None."""
    layout: tl.constexpr = scoring.positions.config.layout
    scores = scoring.scores(products, row, col, transposed).values
    if mask is not None:
        scores = tl.where(mask.should_mask(EveryPosition.new(layout.rows, layout.cols, transposed)), NOTHING, scores)
    weights = terms.weights(scores, scoring.unit, transposed)
    kept, upstream = weights, weight_gradients.values
    if keeps is not None:
        keeps = tl.trans(keeps) if transposed else keeps
        kept, upstream = tl.where(keeps, weights, 0.0), tl.where(keeps, upstream * keep_scale, 0.0)
    gradients = weights * (upstream - spread(terms.delta, transposed))
    if mask is not None or scoring.bias is not None:
        gradients = tl.where(scores == NOTHING, 0.0, gradients)  # a hidden value may have overflowed its product
    return products.replace(values=kept), gradients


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
    """Write each row's `RowTerms` and, with `sinks`, its share of their gradient."""
    outputs = TensorValue.new(out)
    row_tiles = tl.cdiv(outputs.shape(2), rows)
    matrix = tl.program_id(0) // row_tiles
    index = (matrix // outputs.shape(1), matrix % outputs.shape(1))
    row = tl.program_id(0) % row_tiles * rows

    upstream = TensorValue.new(grad_out).matrix(index).load_tile(row, 0, rows, cols).to(tl.float32)
    delta = upstream.scale_and_mask(outputs.matrix(index).load_tile(row, 0, rows, cols).values, None).row_sum().values
    if grad_lse is not None:
        delta -= TensorValue.new(grad_lse).matrix(index).load_rowwise(row, 0, rows).values
    saved = TensorValue.new(states).matrix(index)
    maximum, total = saved.load_rowwise(row, 0, rows).values, saved.load_rowwise(row, 1, rows).values
    empty = total == 0
    terms = RowTerms(
        RowWise(tl.where(empty, 0.0, maximum)),
        RowWise(tl.log2(tl.where(empty, 1.0, total))),
        RowWise(tl.where(empty, 0.0, delta)),
    )

    written = TensorOutput.new(row_terms).matrix(index)
    written.store_rowwise(row, 0, terms.shift)
    written.store_rowwise(row, 1, terms.log2_total)
    written.store_rowwise(row, 2, terms.delta)
    if sinks is not None:
        weight = tl.reshape(terms.weights(tl.load(sinks + index[1]).to(tl.float32), 1.0, False), (rows,))
        written.store_rowwise(row, 3, RowWise(-weight * terms.delta.values))
