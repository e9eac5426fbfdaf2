"""The public names with which someone describes the strata of an operation of their own."""

from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import find

from rudnn_conformance import Supports, suite
from rudnn_conformance._cases.features import layout_features
from rudnn_conformance._check.search import draw_cases
from rudnn_conformance.suite import Case, Layout, RunSettings, Stratum, strategies


@dataclass(frozen=True, kw_only=True)
class NormCase(Case):
    rows: int = 1
    width: int = 1
    layout: Layout = Layout()


SETTINGS = RunSettings(foreign=True, supports=Supports(dtypes=["float16", "bfloat16"]))
norm_cases = partial(strategies.cases, NormCase, SETTINGS)


def drawn(cases, count=60):
    return [draw.case for draw in draw_cases(Stratum("any", cases), count, 0, "norm")]


def test_the_public_names():
    assert suite.__all__ == ["Case", "Layout", "Operation", "RunSettings", "Stratum", "Trial", "strategies"]
    assert strategies.__all__ == ["between", "cases", "layouts", "lengths", "seeds"]
    assert all(hasattr(module, name) for module in (suite, strategies) for name in module.__all__)


def test_a_field_is_drawn_fixed_or_left_at_its_default():
    cases = drawn(norm_cases(rows=strategies.between(3, 6), width=7))
    assert {(case.rows, case.width, case.layout) for case in cases} == {(rows, 7, Layout()) for rows in (3, 4, 5, 6)}


def test_the_seed_and_a_declared_dtype_are_drawn_unless_given():
    cases = drawn(norm_cases())
    assert {case.dtype for case in cases} == {"float16", "bfloat16"}
    assert len({case.seed for case in cases}) > 50
    assert drawn(norm_cases(seed=5, dtype="float16"), 3) == [NormCase(seed=5, dtype="float16")]


def test_hypothesis_can_search_and_shrink_the_cases():
    cases = norm_cases(rows=strategies.between(3, 20), width=strategies.between(1, 300))
    assert find(cases, lambda case: case.width > 40) == NormCase(dtype="float16", rows=3, width=41)


def test_a_misspelt_field_is_named_beside_the_real_ones():
    with pytest.raises(TypeError, match=r"NormCase has no field 'widht'; its fields are .*rows, width, layout"):
        norm_cases(widht=3)


def test_a_field_without_a_default_must_be_given():
    @dataclass(frozen=True, kw_only=True)
    class Sized(Case):
        size: int

    with pytest.raises(TypeError, match="'size' of Sized has no default"):
        strategies.cases(Sized, SETTINGS)
    assert drawn(strategies.cases(Sized, SETTINGS, size=2), 1)[0].size == 2


def test_lengths_keep_to_their_range_and_favour_the_edges_of_tiles():
    widths = [case.width for case in drawn(norm_cases(width=strategies.lengths(20, 300)), 200)]
    assert (min(widths), max(widths)) == (20, 300)
    assert sum(width % 16 in (15, 0, 1) for width in widths) > 80  # an even draw would give about 38


@pytest.mark.parametrize("strategy", [strategies.between, strategies.lengths])
def test_an_empty_range_is_refused(strategy):
    with pytest.raises(ValueError, match="no integer from 5 up to 4"):
        strategy(5, 4)


def test_layouts_are_of_the_named_kinds_and_never_huge():
    cases = drawn(norm_cases(layout=strategies.layouts(2, ["sliced", "broadcast", "huge"])))
    assert {kind for case in cases for kind in layout_features(case.layout, 2)} == {"sliced layout", "broadcast layout"}


def test_a_misspelt_kind_of_layout_is_refused():
    with pytest.raises(ValueError, match="'slised'; accepted are contiguous, transposed, sliced"):
        strategies.layouts(2, ["slised"])


@pytest.mark.parametrize("cases", [NormCase(), [NormCase()], norm_cases])
def test_a_stratum_needs_a_strategy(cases):
    with pytest.raises(TypeError, match="the stratum 'any' needs a Hypothesis strategy"):
        Stratum("any", cases)


@pytest.mark.parametrize("count", [0, -1, 2.5])
def test_a_stratum_needs_at_least_one_case(count):
    with pytest.raises(ValueError, match=f"the stratum 'any' got the count {count}"):
        Stratum("any", norm_cases(), count)
