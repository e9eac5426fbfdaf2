import pytest
import torch

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.strategies import layouts_of_kind, lengths
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._cases.supports import LAYOUTS
from rudnn_conformance._cases.values import Values
from rudnn_conformance._check.search import draw_cases
from rudnn_conformance._judging.placed import Placed

CPU = torch.device("cpu")
SHAPE = (2, 3, 4, 5)
IS_OF_KIND = {
    "contiguous": lambda tensor: tensor.is_contiguous() and tensor.data_ptr() % 64 == 0,
    "transposed": lambda tensor: not tensor.is_contiguous() and tensor.stride(-1) == 1,
    "sliced": lambda tensor: tensor.stride(-2) > tensor.shape[-1] and tensor.stride(-1) == 1,
    "strided": lambda tensor: tensor.stride(-1) > 1,
    "broadcast": lambda tensor: 0 in tensor.stride(),
    "misaligned": lambda tensor: tensor.data_ptr() % 16 != 0,
    "huge": lambda tensor: any((size - 1) * step >= 2**31 for size, step in zip(SHAPE, tensor.stride(), strict=True)),
}


def drawn(strategy, count):
    return [draw.case for draw in draw_cases(Stratum("any", strategy), count, 0, "suite")]


def test_values_of_generator_version_1_never_change():
    assert Values(7).integers("x", (5,), 0, 999).tolist() == [381, 440, 258, 699, 954]
    assert Values(7).normal("x", (2,)).float().tolist() == [-0.3011265993118286, -0.14855782687664032]


def test_values_have_their_distribution_and_a_stream_per_name():
    values = Values(0)
    normal = values.normal("q", (40_000,))
    assert (float(normal.mean()), float(normal.std())) == pytest.approx((0, 1), abs=0.02)
    assert abs(float((normal * values.normal("k", (40_000,))).mean())) < 0.02
    assert values.integers("n", (500,), -2, 2).unique().tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_kind_of_layout_is_what_it_says_and_keeps_the_values(kind):
    values = Values(0).normal("x", SHAPE).half()
    for layout in drawn(layouts_of_kind(len(SHAPE), kind), 6):
        placed = Placed(values, layout, CPU)
        expected = values if layout.repeated is None else values.narrow(layout.repeated, 0, 1).expand(SHAPE)
        assert IS_OF_KIND[kind](placed.tensor), layout
        assert torch.equal(placed.tensor, expected)
        assert not placed.elements_changed()
        assert not placed.surroundings_changed()


@pytest.mark.parametrize("layout", [Layout(), Layout(step=2), Layout(huge=0)])
@pytest.mark.parametrize("side", ["before", "after"])
def test_nan_surrounds_a_tensor_and_a_write_there_is_noticed(layout, side):
    placed = Placed(torch.ones(3, 4, dtype=torch.float16), layout, CPU)
    tensor = placed.tensor
    position = tensor.storage_offset() - 1 if side == "before" else tensor[-1, -1].storage_offset() + 1
    neighbour = tensor.as_strided((), (), position)
    assert neighbour.isnan()
    neighbour.zero_()
    assert placed.surroundings_changed()
    assert not placed.elements_changed()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
@pytest.mark.parametrize("layout", [Layout(), Layout(repeated=0), Layout(huge=0), Layout(order=(1, 0))])
def test_degenerate_shapes_can_be_placed(shape, layout):
    placed = Placed(torch.ones(shape, dtype=torch.bool), layout, CPU)
    assert placed.tensor.shape == shape
    assert not placed.surroundings_changed()


def test_lengths_reach_tile_edges_and_stay_in_range():
    found = {case.seed for case in drawn(lengths(0, 130).map(lambda length: Case(seed=length)), 120)}
    assert {0, 1, 63, 64, 65, 127, 128, 129} <= found <= set(range(131))
