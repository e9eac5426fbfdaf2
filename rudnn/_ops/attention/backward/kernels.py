"""The backward kernels: one for the queries, one for the keys and values, and one for a bias that broadcasts."""

import triton
import triton.language as tl

from rudnn._ops.attention.backward.tile_gradients import RowTerms, Weights
from rudnn._ops.attention.scoring import Scoring, dropout_keeps
from rudnn._ops.attention.sequence import Sequence
from rudnn._ops.attention.tiling import locate_keys, locate_queries
from rudnn._ops.attention.visibility import Visibility
from rudnn._ops.attention.walks import RangeWalk
from rudnn.components import EveryPosition, TensorKey, TensorOutput, TensorQuery, TensorValue, TensorView, Tile
from rudnn.runtime import Value


@triton.jit(do_not_specialize=["heads", "group", "row_tiles", "band"])
def attention_backward_queries(
    q: Value,
    k: Value,
    v: Value,
    q_map: Value,
    k_map: Value,
    v_map: Value,
    bias: Value,
    bias_map: Value,
    mask: Value,
    slopes: Value,
    lengths: Value,
    numbers: Value,
    heads: Value,
    group: Value,
    grad_out: Value,
    grad_out_map: Value,
    row_terms: Value,
    lists: Value,
    grad_q: Value,
    grad_bias: Value,
    row_tiles: Value,
    band: Value,
    tiling: tl.constexpr,
) -> None:
    """One tile of queries against all its keys."""
    batch, head, tile = locate_queries(lengths, row_tiles, heads, band, tiling)
    row = tile * tiling.rows
    sequence = Sequence.new(lengths, None, batch)
    visibility = Visibility.new(mask, sequence, head, tiling)
    scoring = Scoring.new(numbers, bias, bias_map, slopes, visibility.logical, sequence, head, tiling)
    walk = visibility.walk(lists, batch, head, tile, over_keys=True)
    keys = visibility.in_window(sequence.key_rows(TensorKey.new(k, k_map), head // group))
    values = sequence.key_rows(TensorValue.new(v, v_map), head // group)
    query = sequence.query_rows(TensorQuery.new(q, q_map), head).load_tile(row, 0, tiling.rows, tiling.head_size)
    upstreams = sequence.query_rows(TensorView.new(grad_out, grad_out_map), head)
    upstream = upstreams.load_tile(row, 0, tiling.rows, tiling.value_size)
    terms = RowTerms(sequence.query_rows(TensorView.new(row_terms), head), row, tiling.rows, False, False)

    no_scores = Tile.zeros(tiling.rows, tiling.cols, tl.float32, tiling.kind)
    query_sum = Tile.zeros(tiling.rows, tiling.head_size, tl.float32, tiling.kind)
    unguarded: tl.constexpr = numbers.seed is None  # see the forward pass
    for edge in tl.static_range(2):
        steps = walk.count(edge)
        if unguarded or steps > 0:
            for step in range(steps):
                col, partial = walk.tile(step, edge)
                key = keys.load_tile(col, 0, tiling.cols, tiling.head_size, inside=not edge)
                value = values.load_tile(col, 0, tiling.cols, tiling.value_size, inside=not edge)
                tile_scoring = scoring.at(row, col)
                tile_mask = visibility.mask_at(row, col, partial) if edge else None
                keeps = None if numbers.seed is None else dropout_keeps(numbers, batch, head, row, col, tiling)
                products = no_scores.mma(query, key.transposed())
                weights = Weights.recompute(products, terms, tile_scoring, tile_mask, keeps)
                gradients = weights.score_gradients(no_scores.mma(upstream, value.transposed()), numbers.keep_scale)
                if grad_bias is not None:
                    Tile.new(gradients).write_results(sequence.query_rows(TensorOutput.new(grad_bias), head), row, col)
                query_sum = query_sum.mma(scoring.product_gradients(products, gradients).to(key.values.dtype), key)

    if grad_q is not None:
        destination = sequence.query_rows(TensorOutput.new(grad_q), head)
        query_sum.mul(numbers.scale).write_results(destination, row)


@triton.jit(do_not_specialize=["heads", "col_tiles", "band"])
def attention_backward_keys(
    q: Value,
    k: Value,
    v: Value,
    q_map: Value,
    k_map: Value,
    v_map: Value,
    bias: Value,
    bias_map: Value,
    mask: Value,
    slopes: Value,
    lengths: Value,
    numbers: Value,
    heads: Value,
    group: Value,
    grad_out: Value,
    grad_out_map: Value,
    row_terms: Value,
    row_terms_map: Value,
    lists: Value,
    grad_k: Value,
    grad_v: Value,
    col_tiles: Value,
    band: Value,
    tiling: tl.constexpr,
) -> None:
    """One tile of keys against the queries of all its heads. Scores are transposed, so that they feed the products."""
    batch, key_head, tile = locate_keys(lengths, col_tiles, heads // group, band, tiling)
    col = tile * tiling.cols
    sequence = Sequence.new(lengths, None, batch)
    key = sequence.key_rows(TensorKey.new(k, k_map), key_head).load_tile(col, 0, tiling.cols, tiling.head_size)
    value = sequence.key_rows(TensorValue.new(v, v_map), key_head).load_tile(col, 0, tiling.cols, tiling.value_size)

    no_scores = Tile.zeros(tiling.cols, tiling.rows, tl.float32, tiling.kind)
    key_sum = Tile.zeros(tiling.cols, tiling.head_size, tl.float32, tiling.kind)
    value_sum = Tile.zeros(tiling.cols, tiling.value_size, tl.float32, tiling.kind)
    unguarded: tl.constexpr = numbers.seed is None  # see the forward pass
    for member in range(group):
        head = key_head * group + member
        visibility = Visibility.new(mask, sequence, head, tiling)
        scoring = Scoring.new(numbers, bias, bias_map, slopes, visibility.logical, sequence, head, tiling)
        walk = visibility.walk(lists, batch, head, tile, over_keys=False)
        queries = sequence.query_rows(TensorQuery.new(q, q_map), head)
        upstreams = sequence.query_rows(TensorView.new(grad_out, grad_out_map), head)
        all_terms = sequence.query_rows(TensorView.new(row_terms, row_terms_map), head)
        for edge in tl.static_range(2):
            steps = walk.count(edge)
            if unguarded or steps > 0:
                for step in range(steps):
                    row, partial = walk.tile(step, edge)
                    query = queries.load_tile(row, 0, tiling.rows, tiling.head_size, inside=not edge)
                    upstream = upstreams.load_tile(row, 0, tiling.rows, tiling.value_size, inside=not edge)
                    terms = RowTerms(all_terms, row, tiling.rows, inside=not edge, transposed=True)
                    tile_scoring = scoring.at(row, col, transposed=True)
                    tile_mask = visibility.mask_at(row, col, partial) if edge else None
                    keeps = None if numbers.seed is None else dropout_keeps(numbers, batch, head, row, col, tiling)
                    products = no_scores.mma(key, query.transposed())
                    weights = Weights.recompute(products, terms, tile_scoring, tile_mask, keeps)
                    value_sum = value_sum.mma(weights.kept().to(upstream.values.dtype), upstream)
                    gradients = weights.score_gradients(no_scores.mma(value, upstream.transposed()), numbers.keep_scale)
                    key_sum = key_sum.mma(scoring.product_gradients(products, gradients).to(query.values.dtype), query)

    if grad_k is not None:
        _write_keyed(key_sum.mul(numbers.scale), grad_k, sequence, key_head, col)
    if grad_v is not None:
        if numbers.keep_scale is not None:
            value_sum = value_sum.mul(numbers.keep_scale)
        _write_keyed(value_sum, grad_v, sequence, key_head, col)


@triton.jit
def _write_keyed(tile: Tile, destination: Value, sequence: Sequence, head: Value, col: Value) -> None:
    """Interior tiles do not mask the keys past the length, so their rows are zeroed here."""
    exists = col + tl.arange(0, tile.values.shape[0]) < sequence.keys
    tile = tile.replace(values=tl.where(exists[:, None], tile.values, 0.0))
    tile.write_results(sequence.owned_key_rows(TensorOutput.new(destination), head), col)


@triton.jit(do_not_specialize=["heads", "group", "batches"])
def attention_backward_bias(
    q: Value,
    k: Value,
    v: Value,
    q_map: Value,
    k_map: Value,
    v_map: Value,
    bias: Value,
    bias_map: Value,
    mask: Value,
    slopes: Value,
    lengths: Value,
    numbers: Value,
    heads: Value,
    group: Value,
    grad_out: Value,
    grad_out_map: Value,
    row_terms: Value,
    grad_bias: Value,
    batches: Value,
    sums_rows: tl.constexpr,
    sums_cols: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """One tile of the bias, summed over every tile of scores that it is broadcast to."""
    output = TensorOutput.new(grad_bias)
    row_tiles, col_tiles = tl.cdiv(output.shape(2), tiling.rows), tl.cdiv(output.shape(3), tiling.cols)
    own_col, own_row = tl.program_id(0) % col_tiles, tl.program_id(0) // col_tiles % row_tiles
    matrix = tl.program_id(0) // col_tiles // row_tiles
    own_batch, own_head = matrix // output.shape(1), matrix % output.shape(1)

    no_scores = Tile.zeros(tiling.rows, tiling.cols, tl.float32, tiling.kind)
    total = no_scores.values
    # Along each axis the bias has the full size, and these loops take one step; or size 1, and they take all.
    for batch in range(own_batch, batches, output.shape(0)):
        sequence = Sequence.new(lengths, None, batch)
        positions = Visibility.new(mask, sequence, own_head, tiling).logical
        for row in range(own_row * tiling.rows, sequence.queries, row_tiles * tiling.rows):
            walk = RangeWalk.new(positions.update((row, 0)), over_keys=True)
            first = walk.first if sums_cols else tl.maximum(walk.first, own_col)
            end = walk.end if sums_cols else tl.minimum(walk.end, own_col + 1)
            for col in range(first * tiling.cols, end * tiling.cols, tiling.cols):
                for head in range(own_head, heads, output.shape(1)):
                    tile_mask = Visibility.new(mask, sequence, head, tiling).mask_at(row, col, True)
                    if mask is None or _shows_any(tile_mask, tiling):
                        scoring = Scoring.new(numbers, bias, bias_map, slopes, positions, sequence, head, tiling)
                        queries = sequence.query_rows(TensorQuery.new(q, q_map), head)
                        keys = sequence.key_rows(TensorKey.new(k, k_map), head // group)
                        upstreams = sequence.query_rows(TensorView.new(grad_out, grad_out_map), head)
                        values = sequence.key_rows(TensorValue.new(v, v_map), head // group)
                        tile_scoring = scoring.at(row, col)
                        products = _tile_product(no_scores, queries, keys, row, col, tiling.head_size)
                        pulls = _tile_product(no_scores, upstreams, values, row, col, tiling.value_size)
                        all_terms = sequence.query_rows(TensorView.new(row_terms), head)
                        terms = RowTerms(all_terms, row, tiling.rows, False, False)
                        keeps = None if numbers.seed is None else dropout_keeps(numbers, batch, head, row, col, tiling)
                        weights = Weights.recompute(products, terms, tile_scoring, tile_mask, keeps)
                        total += weights.score_gradients(pulls, numbers.keep_scale)

    if sums_rows:
        total = tl.sum(total, 0, keep_dims=True)
    if sums_cols:
        total = tl.sum(total, 1, keep_dims=True)
    Tile.new(total).write_results(output.matrix((own_batch, own_head)), own_row * tiling.rows, own_col * tiling.cols)


@triton.jit
def _shows_any(mask: Value, tiling: tl.constexpr) -> Value:
    return tl.min(mask.should_mask(EveryPosition.new(tiling.rows, tiling.cols)).to(tl.int32)) == 0


@triton.jit
def _tile_product(start: Tile, by_query: Value, by_key: Value, row: Value, col: Value, width: tl.constexpr) -> Value:
    left = by_query.load_tile(row, 0, start.values.shape[0], width)
    return start.mma(left, by_key.load_tile(col, 0, start.values.shape[1], width).transposed())
