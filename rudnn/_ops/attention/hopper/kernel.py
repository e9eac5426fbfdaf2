"""The forward pass with specialised warps: one loads, and each group of four computes 64 queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from rudnn._ops.attention.hopper.ring import Ring, allocate_tiles, as_matrix
from rudnn._ops.attention.hopper.schedule import Schedule, Task
from rudnn._ops.attention.scoring import Scoring
from rudnn._ops.attention.sequence import Sequence
from rudnn.components import EveryPosition, RowWise, SoftmaxState, TensorKey, TensorQuery, TensorValue, Tile
from rudnn.components.softmax import NOTHING
from rudnn.runtime import Component, Value

GROUP_ROWS = gl.constexpr(64)  # of a warp group's product


class Rings(Component):
    queries: Ring  # a stage for each warp group
    keys: Ring
    values: Ring


class Results(Component):
    out: Value  # a descriptor
    states: Value  # contiguous, like the next
    lse: Value
    staged: Value  # shared memory for each warp group's part of `out`


@gluon.jit(do_not_specialize=["heads", "group", "slots", "row_tiles", "band"])
def attention_forward_hopper(
    q: Value,
    k: Value,
    v: Value,
    q_map: Value,
    k_map: Value,
    v_map: Value,
    lengths: Value,
    numbers: Value,
    heads: Value,
    group: Value,
    out_map: Value,
    states: Value,
    lse: Value,
    slots: Value,
    row_tiles: Value,
    band: Value,
    tiling: gl.constexpr,
    stages: gl.constexpr,
) -> None:
    groups: gl.constexpr = tiling.rows // GROUP_ROWS
    schedule = Schedule(Sequence.new(lengths, None, 0), slots, row_tiles, heads, band, tiling)
    scoring = Scoring.new(numbers, None, None, None, None, None, None, tiling)
    rings = Rings(Ring.new(q_map, groups, 1), Ring.new(k_map, stages, groups), Ring.new(v_map, stages, groups))
    results = Results(out_map, states, lse, allocate_tiles(out_map, groups))
    query, key, value = TensorQuery.new(q, q_map), TensorKey.new(k, k_map), TensorValue.new(v, v_map)
    # The lists give the warps and the registers of all but the first. The loading warp counts as a group of four,
    # and the groups' registers may add up to 512.
    if groups == 2:
        gl.warp_specialize(
            [
                (_compute, (schedule, rings, scoring, results, gl.constexpr(0))),
                (_compute, (schedule, rings, scoring, results, gl.constexpr(1))),
                (_load, (schedule, rings, query, key, value, group)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (schedule, rings, scoring, results, gl.constexpr(0))),
                (_compute, (schedule, rings, scoring, results, gl.constexpr(1))),
                (_compute, (schedule, rings, scoring, results, gl.constexpr(2))),
                (_load, (schedule, rings, query, key, value, group)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _load(schedule: Schedule, rings: Rings, query: Value, key: Value, value: Value, group: Value) -> None:
    groups: gl.constexpr = schedule.tiling.rows // GROUP_ROWS
    turn = 0
    for round in range(schedule.rounds()):
        task = schedule.task(round)
        queries = task.sequence.query_rows(query, task.head)
        for own in gl.static_range(groups):
            rings.queries.load(round * groups + own, queries, task.row + own * GROUP_ROWS)
        keys = task.sequence.key_rows(key, task.head // group)
        values = task.sequence.key_rows(value, task.head // group)
        for step in range(task.steps()):
            rings.keys.load(turn, keys, task.col(step))
            rings.values.load(turn, values, task.col(step))
            turn += 1


@gluon.jit
def _compute(schedule: Schedule, rings: Rings, scoring: Scoring, results: Results, own: gl.constexpr) -> None:
    """A step starts this tile's scores and the last tile's P·V, and does the softmax while P·V runs."""
    tiling: gl.constexpr = schedule.tiling
    no_scores = _zeros(tiling.cols)
    turn = 0
    for round in range(schedule.rounds()):
        task = schedule.task(round)
        row, query_turn = task.row + own * GROUP_ROWS, round * (tiling.rows // GROUP_ROWS) + own
        output = Tile.new(_zeros(tiling.value_size))
        nothing = gl.full([GROUP_ROWS], NOTHING, gl.float32, gl.SliceLayout(1, no_scores.type.layout))
        state = SoftmaxState(RowWise(nothing), RowWise(gl.zeros_like(nothing)), gl.cast(scoring.unit, gl.float32))

        rings.queries.wait(query_turn)
        query = rings.queries.tile(query_turn)
        rings.keys.wait(turn)
        products = warpgroup_mma(query, rings.keys.tile(turn).permute((1, 0)), no_scores, use_acc=False)
        rings.keys.release(turn)
        scores = _masked(scoring.scores(Tile.new(products)), task, row, 0)
        weights, state, rescale = scores.softmax(None, state, None)
        pairs = _paired(weights.values, query.dtype)
        rings.values.wait(turn)

        edges = gl.maximum(task.walk.count(True), 1)
        for inside in gl.static_range(2):
            for step in range(edges if inside else 1, task.steps() if inside else edges):
                turn += 1
                operand = _as_operand(pairs, query.dtype, output)
                rings.keys.wait(turn)
                key = rings.keys.tile(turn).permute((1, 0))
                multiplying = warpgroup_mma(query, key, no_scores, use_acc=False, is_async=True)
                summing = warpgroup_mma(operand, rings.values.tile(turn - 1), output.values, is_async=True)
                products = warpgroup_mma_wait(1, deps=[multiplying])
                rings.keys.release(turn)
                scores = scoring.scores(Tile.new(products))
                if not inside:
                    scores = _masked(scores, task, row, step)
                weights, state, rescale = scores.softmax(None, state, None)
                # Without a barrier here, and the weights among `deps`, ptxas moves the next wait above the softmax.
                rings.values.wait(turn)
                summed, exponentials = warpgroup_mma_wait(0, deps=[summing, weights.values])
                rings.values.release(turn - 1)
                output = Tile.new(summed).scale_mul(_by_rows_of(rescale, output))
                pairs = _paired(exponentials, query.dtype)

        rings.queries.release(query_turn)
        operand = _as_operand(pairs, query.dtype, output)
        output = Tile.new(warpgroup_mma(operand, rings.values.tile(turn), output.values))
        rings.values.release(turn)
        _write(results, task, own, output.scale_div(_by_rows_of(state.total, output)), state)
        turn += 1
    tma.store_wait(0)


@gluon.jit
def _write(results: Results, task: Task, own: gl.constexpr, output: Tile, state: SoftmaxState) -> None:
    staged, row = results.staged.index(own), task.row + own * GROUP_ROWS
    tma.store_wait(0)  # for the last task's output to have left
    as_matrix(staged).store(output.values.to(staged.dtype))
    fence_async_shared()
    tma.async_copy_shared_to_global(results.out, [task.sequence.batch, task.head, row, 0], staged)

    rows = row + gl.arange(0, GROUP_ROWS, state.total.values.type.layout)
    at = (task.sequence.batch * results.out.shape[1] + task.head).to(gl.int64) * task.sequence.queries + rows
    exists = rows < task.sequence.queries
    gl.store(results.states + 2 * at, state.maximum.values, exists)
    gl.store(results.states + 2 * at + 1, state.total.values, exists)
    gl.store(results.lse + at, state.log_sum_exp().values, exists)


# Gluon wants a layout for each tensor. So the components' methods that make one from nothing have stand-ins here.


@gluon.jit
def _zeros(cols: gl.constexpr) -> Value:
    return gl.zeros([GROUP_ROWS, cols], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16]))


@gluon.jit
def _masked(scores: Tile, task: Task, row: Value, step: Value) -> Value:
    layout: gl.constexpr = scores.values.type.layout
    rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, layout))
    cols = gl.arange(0, scores.values.shape[1], gl.SliceLayout(0, layout))[None, :]
    # These bits are the same for all of a thread's columns. Without them the columns are constants, in no register.
    by_thread = cols & 6
    mask = task.visibility.mask_at(row, task.col(step) + by_thread, True)
    hidden = mask.should_mask(EveryPosition(rows[:, None], cols - by_thread, False))
    return scores.replace(values=gl.where(hidden, NOTHING, scores.values))


@gluon.jit
def _paired(weights: Value, dtype: gl.constexpr) -> Value:
    """Two weights in each word. A loop would carry them in a register each, at two more instructions for a pair."""
    low, high = gl.split(gl.reshape(weights, (GROUP_ROWS, weights.shape[1] // 2, 2)))
    rounding: gl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $2;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(rounding, "=r,f,f", [high, low], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(pairs: Value, dtype: gl.constexpr, output: Tile) -> Value:
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16))
    weights = gl.reshape(halves, (GROUP_ROWS, 2 * pairs.shape[1])).to(dtype, bitcast=True)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, output.values.type.layout, 2), assert_trivial=True)


@gluon.jit
def _by_rows_of(numbers: RowWise, tile: Tile) -> Value:
    return RowWise(gl.convert_layout(numbers.values, gl.SliceLayout(1, tile.values.type.layout), assert_trivial=True))
