"""The component models on inputs whose answers can be worked out on paper."""

import math

import pytest
import torch

from rudnn_reference import (
    BiasGlobalReader,
    EveryPosition,
    MaskConfig,
    MaskLayout,
    MaskTile,
    RowWise,
    SoftmaxState,
    StageMemoryConfig,
    StridedTile,
    TensorKey,
    TensorOutput,
    TensorQuery,
    TensorView,
    Tile,
    TileKind,
    attention,
)

HIDDEN = -math.inf


def tile(rows, dtype=torch.float32):
    return Tile.new(torch.tensor(rows, dtype=dtype))


def by_row(*values):
    return RowWise(torch.tensor(values, dtype=torch.float32))


def values(tile_or_rowwise):
    return tile_or_rowwise.values.mid.tolist()


def picture(mask, rows, cols):
    return ["".join(".#"[cell] for cell in row) for row in mask.should_mask(EveryPosition.new(rows, cols)).tolist()]


def test_lane_5_of_an_8_by_8_tile():
    contiguous, split = MaskLayout(8, 8, "contiguous"), MaskLayout(8, 8, "split_rows")
    assert [contiguous.absolute_pos((0, col), 5) for col in (0, 1)] == [(1, 2), (1, 3)]
    assert [split.absolute_pos((row, 0), 5) for row in (0, 1)] == [(0, 5), (4, 5)]
    assert MaskLayout(8, 8).absolute_pos((3, 4), 5) == (3, 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((3, 5, "contiguous"), "lanes do not divide a tile"),
        ((4, 8, "split_rows"), "even number"),
        ((64, 2, "contiguous"), "columns do not divide"),
        ((2, 6, "split_rows", 2), None),
        ((1, 64, "split_rows"), "lanes of a row"),
        ((8, 8, "diagonal"), "inner must be"),
    ],
)
def test_a_layout_is_refused_for_the_rule_that_it_breaks(arguments, cause):
    if cause is None:
        assert MaskLayout(*arguments).lane_cols == 3
    else:
        with pytest.raises(ValueError, match=cause):
            MaskLayout(*arguments)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["...#", "...#", "####"]),
        ({"causal": True}, [".###", "..##", "####"]),
        ({"causal": True, "align": "lower_right"}, ["..##", "...#", "####"]),
        ({"window": (0, 1)}, ["..##", "#..#", "####"]),
        ({"causal": True, "rows_per_query": 2}, [".###", ".###", "..##"]),
    ],
)
def test_a_logical_mask_over_two_queries_and_three_keys(options, expected):
    assert picture(MaskTile.new((2, 3), MaskConfig(MaskLayout(3, 4), **options)), 3, 4) == expected


def test_a_materialized_mask_keeps_its_data_when_only_moved_and_its_origin_when_only_loaded():
    mask = MaskTile.new(None, MaskConfig(MaskLayout(2, 2), causal=True, materialized=True))
    assert picture(mask, 2, 2) == [".#", ".."]
    mask = mask.update((2, 0), tile([[-1e-30, 0], [-0.0, 0]]))
    assert picture(mask, 2, 2) == ["#.", ".."], "a later block of rows sees these keys"
    assert picture(mask.update((2, 2)), 2, 2) == ["##", ".."]
    assert picture(mask.update_tile(tile([[0, 0], [0, 7]], torch.int8)), 2, 2) == ["..", ".#"]


def test_mask_data_may_come_from_a_strided_tile():
    mask, buffer = MaskTile.new(None, MaskConfig(MaskLayout(2, 3), materialized=True)), torch.tensor([9, 0, 5, 0, 0, 0])
    assert picture(mask.update((4, 4), StridedTile.new(buffer, 6, 0, 3)), 2, 3) == ["#.#", "..."]
    assert picture(mask.update_tile(StridedTile.new(buffer, 6, 1, 2, column_major=True)), 2, 3) == ["...", "#.."]


def test_mul_takes_a_number_or_a_tile():
    assert values(tile([[1, -2]]).mul(0.5)) == [[0.5, -1]]
    assert values(tile([[1, -2]]).mul(tile([[3, -4]]))) == [[3, 8]]


def test_a_tile_state_gives_tiles_but_no_vectors():
    view = TensorView.new(TensorView.tile_state(torch.arange(4.0)))
    assert values(view.matrix().load_tile(0, 2, 1, 4)) == [[2, 3, 0, 0]]
    with pytest.raises(TypeError, match="pass state, not tile_state"):
        view.read(0)


def test_visible_ranges_of_a_causal_window():
    mask = MaskTile.new((10, 10), MaskConfig(MaskLayout(2, 2), causal=True, window=(3, None))).update((4, 4))
    assert mask.visible_cols() == (1, 6, 2, 5)
    assert mask.visible_rows() == (4, 9, 5, 8)
    assert mask.update((10, 10)).visible_cols() == (0, 0, 0, 0)


def test_the_128_byte_swizzle_of_16_byte_vectors():
    window = StridedTile.new(torch.arange(64.0), 16, 0, 8, vector_size=4, swizzle=128)
    assert [window.vector_index(1, minor) for minor in range(8)] == [9, 8, 11, 10, 13, 12, 15, 14]
    assert values(window.load_tile(1, 2, 1, 4)) == [[38, 39, 32, 33]]


def test_strided_tiles_by_column_and_with_stride_0():
    buffer = torch.arange(1.0, 9.0)
    assert values(StridedTile.new(buffer, 8, 1, 4, column_major=True).load_tile(0, 0, 2, 3)) == [[2, 6, 0], [3, 7, 0]]
    assert values(StridedTile.new(buffer, 4, 1, 0, vector_size=2).load_tile(0, 0, 2, 2)) == [[3, 4], [3, 4]]


def test_a_view_counts_and_reads_vectors():
    view = TensorQuery.new(torch.arange(48.0).reshape(1, 1, 3, 16)[..., :8])
    assert (view.vector_size(), view.len(), view.buffer_len()) == (4, 6, 12)
    assert (view.rank(), view.shape(2), view.stride(2)) == (4, 3, 16)
    assert view.read(2).tolist() == [8, 9, 10, 11], "no strides are applied"
    assert view.read_window(10, 12).flatten().tolist() == list(range(40, 48))
    for outside in (-1, 12):
        with pytest.raises(IndexError):
            view.read(outside)


def test_only_the_output_is_written():
    tensor = torch.zeros(2, 4)
    with pytest.raises(TypeError, match="only a TensorOutput"):
        TensorKey.new(tensor).write(1, torch.ones(4))
    TensorKey.new(tensor).read_window(0, 2).fill_(9)
    TensorOutput.new(tensor).write(1, torch.ones(4))
    assert tensor.tolist() == [[0] * 4, [1] * 4]


def test_packed_grouped_and_paged_rows():
    view = TensorKey.new(torch.arange(1.0, 13.0).reshape(3, 2, 2, 1))

    def column(matrix):
        return values(matrix.load_rowwise(0, 0, 4))

    assert column(view.matrix((1, 0)).cut_rows(1, 1)) == [6, 0, 0, 0]
    assert column(view.grouped(view.matrix((1, 0)), 2)) == [5, 7, 6, 8]
    table = TensorView.new(torch.tensor([[99, -1]])).matrix()
    assert column(view.paged(1, table, 3, 2)) == [11, 12, 3, 0]


def test_the_bias_is_cut_cast_padded_and_repeated():
    config = StageMemoryConfig(4, torch.bfloat16)
    view = TensorView.new(torch.tensor([1.0, 2.0, 257.0, 4.0])).matrix().cut_cols(2)
    stage = BiasGlobalReader.new(view, config).load_stage().stage()
    assert values(Tile.zeros(2, 4, torch.float32).copy_from(stage, "acc", 2, 4, 8)) == [[256, 4, 0, 0]] * 2
    assert BiasGlobalReader.new(None, config).load_stage().stage() is None


def test_row_operations():
    scores = tile([[1, 3], [HIDDEN, HIDDEN]])
    assert values(scores.row_max(by_row(2, HIDDEN))) == [3, HIDDEN]
    assert values(scores.exp_diff(by_row(3, HIDDEN))) == [[pytest.approx(math.exp(-2)), 1], [0, 0]]
    assert values(tile([[1, 3], [5, 7]]).scale_div(by_row(2, 0))) == [[0.5, 1.5], [0, 0]]
    ones = tile([[1]], torch.bfloat16)
    assert (values(ones.rowwise_scale(by_row(257))), values(ones.scale_mul(by_row(257)))) == ([[257]], [[256]])


def test_only_tensor_core_tiles_are_allowed_the_error_of_tf32():
    def radius(kind):
        return float(Tile.zeros(1, 1, torch.float32, kind).mma(tile([[1]]), tile([[1 + 2**-12]])).values.rad)

    assert radius(TileKind.REGISTER) < 2**-20 < 2**-12 < radius(TileKind.MMA)


def test_two_online_steps():
    weights, state, alpha = tile([[2, 4], [HIDDEN, HIDDEN]]).softmax(None, SoftmaxState.new(2), 0.5)
    assert values(weights) == [[pytest.approx(0.3678794), 1], [0, 0]]
    assert (values(state.maximum), values(state.total)) == ([2, HIDDEN], [pytest.approx(1.3678794), 0])
    assert values(alpha) == [0, 1]

    hide = tile([[0, 1], [1, 1]])
    weights, state, alpha = tile([[6, math.nan], [1, 2]]).softmax(hide, state, 0.5)
    assert values(weights) == [[1, 0], [0, 0]]
    assert (values(state.maximum), values(state.total)) == ([3, HIDDEN], [pytest.approx(1.5032146), 0])
    assert values(alpha) == [pytest.approx(0.3678794), 1]
    assert 0 < state.total.values.rad[0] < 1e-5


def test_attention_from_the_components_is_the_attention_model():
    q, k, v = torch.randn(3, 1, 1, 11, 4, generator=torch.Generator().manual_seed(0))
    mask = MaskTile.new((11, 11), MaskConfig(MaskLayout(16, 4), causal=True))
    queries, keys, table = (TensorQuery.new(tensor).matrix((0, 0)) for tensor in (q, k, v))
    output, state = Tile.zeros(16, 4, torch.float32, TileKind.REGISTER), SoftmaxState.new(16)
    for start in range(0, 11, 4):
        scores = output.fill_zero().mma(queries.load_tile(0, 0, 16, 4), keys.load_tile(start, 0, 4, 4).transposed())
        weights, state, alpha = scores.softmax(mask.update((0, start)), state, 0.5)
        output = output.scale_mul(alpha).mma(weights, table.load_tile(start, 0, 4, 4))
    result = torch.zeros(11, 4, dtype=torch.float64)
    output.scale_div(state.total).write_results(TensorOutput.new(result).matrix())
    torch.testing.assert_close(result, attention(q, k, v, causal=True)["out"].mid[0, 0], rtol=1e-12, atol=1e-12)
