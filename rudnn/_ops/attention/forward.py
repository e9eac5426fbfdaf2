"""The forward pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rudnn._ops.attention import hopper, paging
from rudnn._ops.attention.call import Call
from rudnn._ops.attention.checks import MAX_LENGTH
from rudnn._ops.attention.merge import merge_states
from rudnn._ops.attention.operands import Operands, loadable, score_unit, whole_state, with_packed_mask
from rudnn._ops.attention.plans import Problem, forward_plan
from rudnn._ops.attention.scoring import Scoring, dropout_keeps
from rudnn._ops.attention.sequence import Sequence
from rudnn._ops.attention.tiling import locate_queries
from rudnn._ops.attention.visibility import Visibility
from rudnn.components import RowWise, SoftmaxState, TensorKey, TensorOutput, TensorQuery, TensorValue, TensorView, Tile
from rudnn.components._float8 import Float8Matrix
from rudnn.components.softmax import NOTHING
from rudnn.runtime import Value, host_can_read, launch, shrinks_to_fit, target_of


def allocate(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE, and each row's final softmax state (maximum, total).

    The backward pass reads the state, not the LSE: beside a maximum of `finfo.min`, the LSE has lost the total.
    """
    lse = call.q.new_empty(call.q.shape[:3], dtype=torch.float32)
    return call.allocate_like(call.q, call.v.shape[3]) if out is None else out, lse, call.allocate_states()


@shrinks_to_fit
def run(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """A given `out` is filled in place of a new one. It may be float32, to be merged with other parts unrounded."""
    out, lse, states = allocate(call, out)
    if call.is_packed:
        _start_as_empty_rows(states, call.sinks)
        lse.copy_(states[..., 0])
    if out.numel() == 0 or call.sequences == 0:
        return out, lse, states

    if call.block_table is not None:
        if host_can_read(call.block_table):
            paging.require_pages_on_cpu(call)
        call = paging.with_a_page(call)
    call = loadable(call)
    problem = Problem.of(call)
    plan = forward_plan(problem, target_of(out.device))
    if plan.warp_groups and out.dtype == call.q.dtype and hopper.covers(call, problem):
        hopper.run(call, problem, plan, out, lse, states)
        return out, lse, states
    # A list of tiles serves one head's mask, or a mask that all heads share.
    listed_by_head = call.mask_varies_by_head and call.mask_blocks is not None
    rows_fit = out.shape[2] * call.group <= MAX_LENGTH  # the plan may rest on too small a hint
    group = call.group if plan.pack_heads and rows_fit and not listed_by_head else 1
    if plan.pack_mask and not (group > 1 and call.mask_varies_by_head):
        call = with_packed_mask(call)
    splits = plan.splits if call.key_starts is None else 1
    parts, part_states = out, states
    if splits > 1:
        parts = out.new_empty((splits * out.shape[0], *out.shape[1:]), dtype=torch.float32)
        part_states = call.allocate_states(copies=splits)
        if call.is_packed:  # the merge reads a part's values only where its state is not empty
            _start_as_empty_rows(part_states, call.sinks)
            parts[0].zero_()

    operands = Operands(call, problem, plan, group)
    row_tiles = operands.row_tiles()
    launch(
        attention_forward,
        (out.shape[0] * call.heads // group * row_tiles, splits),
        plan,
        **operands.shared(),
        block_table=TensorView.tile_state(call.block_table),
        k_scale=operands.scale_state(call.k_scale),
        v_scale=operands.scale_state(call.v_scale),
        sinks=operands.per_head_state(call.sinks),
        lists=operands.tile_lists(over_keys=True),
        out=whole_state(parts),
        states=whole_state(part_states),
        lse=operands.state(lse[..., None]) if splits == 1 else None,
        batches=out.shape[0],
        row_tiles=row_tiles,
        band=operands.band(call.keys) * call.group // group,
    )
    if splits > 1:
        merge_states(parts, part_states, score_unit(call), out, lse, states)
    return out, lse, states


def _start_as_empty_rows(states: Tensor, sinks: Tensor | None) -> None:
    """No program visits a packed token that belongs to no sequence. Of several splits, the first holds the sink."""
    maximum, total = states.unbind(3)
    maximum.fill_(-math.inf)
    if sinks is not None:
        maximum[0] = sinks[:, None]
    total.copy_(maximum != -math.inf)


@triton.jit(do_not_specialize=["heads", "group", "batches", "row_tiles", "band"])
def attention_forward(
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
    block_table: Value,
    k_scale: Value,
    v_scale: Value,
    sinks: Value,
    lists: Value,
    out: Value,
    states: Value,
    lse: Value,
    batches: Value,
    row_tiles: Value,
    band: Value,
    tiling: tl.constexpr,
) -> None:
    """One tile of queries against its share of the keys. Without `lse`, the keys are split along the grid's axis 1."""
    batch, head, tile = locate_queries(lengths, row_tiles, heads, band, tiling)
    row = tile * tiling.rows
    from_grid: tl.constexpr = lse is None or tiling.lacks_registers  # with constants, Triton 3.6 spills there
    split = tl.program_id(1) if from_grid else 0
    splits = tl.num_programs(1) if from_grid else 1

    sequence = Sequence.new(lengths, block_table, batch)
    visibility = Visibility.new(mask, sequence, head, tiling)
    scoring = Scoring.new(numbers, bias, bias_map, slopes, visibility.logical, sequence, head, tiling)
    walk = visibility.walk(lists, batch, head, tile, over_keys=True)
    keys = sequence.key_rows(TensorKey.new(k, k_map), head // group, tiling.page_size)
    values = visibility.in_window(sequence.key_rows(TensorValue.new(v, v_map), head // group, tiling.page_size))
    queries = sequence.query_rows(TensorQuery.new(q, q_map), head, tiling.group)
    query = queries.load_tile(row, 0, tiling.rows, tiling.head_size)
    if tiling.tail_size:
        query_tail = queries.load_tile(row, tiling.head_size, tiling.rows, tiling.tail_size)
    if tiling.values_in_keys:
        keys = visibility.in_window(keys)

    no_scores = Tile.zeros(tiling.rows, tiling.cols, tl.float32, tiling.kind)
    output = Tile.zeros(tiling.rows, tiling.value_size, tl.float32, tiling.kind)
    state = SoftmaxState.new(tiling.rows, scoring.unit)
    if sinks is not None:
        sink = sequence.query_rows(TensorView.new(sinks), head, tiling.group).load_rowwise(row, 0, tiling.rows)
        maximum = tl.where(split == 0, sink.values.to(tl.float32), NOTHING)
        state = state.replace(maximum=RowWise(maximum), total=RowWise(tl.where(maximum == NOTHING, 0.0, 1.0)))
    if block_table is not None:
        lost = paging.sees_missing_page(values, split, splits)
        state = state.replace(total=RowWise(tl.where(lost, float("nan"), state.total.values)))

    if tiling.float8 is not None:
        keys = Float8Matrix(keys, tiling.float8, query.values.dtype)
        values = Float8Matrix(values, tiling.float8, query.values.dtype)
    key_unit = None if k_scale is None else _of_head(k_scale, head // group)

    # ptxas serialises some loops' products unless they are guarded against being empty, and others' if they are.
    unguarded: tl.constexpr = numbers.seed is None and bias is None
    if tiling.lacks_registers:  # a second loop, for the tiles that need no mask, would spill
        walk = walk.without_interior()
    for edge in tl.static_range(1 if tiling.lacks_registers else 0, 2):
        share = tl.cdiv(walk.count(edge), splits)
        first, end = split * share, tl.minimum((split + 1) * share, walk.count(edge))
        if unguarded or first < end:
            for step in range(first, end):
                col, partial = walk.tile(step, edge)
                tile_scoring = scoring.at(row, col)
                tile_mask = visibility.mask_at(row, col, partial) if edge else None
                keeps = None if numbers.seed is None else dropout_keeps(numbers, batch, head, row, col, tiling)
                key = keys.load_tile(col, 0, tiling.cols, tiling.head_size, inside=not edge)
                products = no_scores.mma(query, key.transposed())
                if tiling.tail_size:
                    key_tail = keys.load_tile(col, tiling.head_size, tiling.cols, tiling.tail_size, inside=not edge)
                    products = products.mma(query_tail, key_tail.transposed())
                scores = tile_scoring.scores(products.scale_and_mask(key_unit, None))
                weights, state, rescale = scores.softmax(tile_mask, state, None, key.values.dtype)
                if keeps is not None:
                    weights = weights.replace(values=tl.where(keeps, weights.values, 0.0))
                if tiling.values_in_keys:
                    value = key
                else:
                    value = values.load_tile(col, 0, tiling.cols, tiling.value_size, inside=not edge)
                output = output.scale_mul(rescale).mma(weights, value)

    if v_scale is not None:
        output = output.mul(_of_head(v_scale, head // group))
    output = output.scale_div(state.total)
    if numbers.seed is not None:
        output = output.mul(numbers.keep_scale)
    part = sequence.in_split(split, batches)
    output.write_results(part.query_rows(TensorOutput.new(out), head, tiling.group), row)
    saved = part.query_rows(TensorOutput.new(states), head, tiling.group)
    saved.store_rowwise(row, 0, state.maximum)
    saved.store_rowwise(row, 1, state.total)
    if lse is not None:
        sequence.query_rows(TensorOutput.new(lse), head, tiling.group).store_rowwise(row, 0, state.log_sum_exp())


@triton.jit
def _of_head(scales: Value, key_head: Value) -> Value:
    """A float8 cache's scale. It multiplies the float32 products: a scaled tile would have to be rounded."""
    return tl.load(TensorView.new(scales).matrix().cut_cols(key_head).base)
