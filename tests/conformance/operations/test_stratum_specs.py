"""Which strata a run gets from their specs."""

from functools import partial

import pytest

from rudnn_conformance import Supports
from rudnn_conformance._check.search import draw_cases
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec, strata_of
from rudnn_conformance.suite import Case, RunSettings, strategies


def strata(specs, settings):
    cases = partial(strategies.cases, Case, settings)
    return {stratum.name: stratum for stratum in strata_of(specs, settings, lambda spec: cases(**spec.fields))}


def values_of(field, stratum):
    return {getattr(draw.case, field) for draw in draw_cases(stratum, 20, 0, "suite")}


@pytest.mark.parametrize(
    ("needs", "lacking"),
    [
        (("causal", "scale"), {"features": ["causal"]}),
        (("sliced",), {"layouts": ["strided"]}),
        (("gradients",), {"gradients": False}),
        (("empty_rows",), {"empty_rows": False}),
        (("hiding",), {"features": ["causal"]}),
    ],
)
def test_a_spec_is_left_out_unless_all_that_it_needs_is_declared(needs, lacking):
    specs = [StratumSpec("plain"), StratumSpec("needy", needs=needs)]
    assert [*strata(specs, RunSettings(foreign=True))] == ["plain", "needy"]
    assert [*strata(specs, RunSettings(foreign=True, supports=Supports(**lacking)))] == ["plain"]


def test_only_types_that_both_the_spec_and_the_subject_name_are_drawn():
    specs = [StratumSpec("wide", dtypes=("float32", "bfloat16")), StratumSpec("single", dtypes=("float32",))]
    (wide,) = strata(specs, RunSettings(foreign=True, supports=Supports(dtypes=["float16", "bfloat16"]))).values()
    assert values_of("dtype", wide) == {"bfloat16"}


def test_a_run_that_is_short_of_time_shares_strata_between_types_and_between_minor_specs():
    minor = [StratumSpec(f"minor {seed}", {"seed": seed}, minor=True) for seed in (1, 2)]
    specs = [StratumSpec("each", dtypes=("float32", "float16"), each_dtype=True), *minor]
    assert [*strata(specs, RunSettings(profile="ci"))] == ["each, float32", "each, float16", "minor 1", "minor 2"]
    each, sample = strata(specs, RunSettings()).values()
    assert (values_of("dtype", each), values_of("seed", sample)) == ({"float32", "float16"}, {1, 2})


def test_joined_specs_need_what_either_needs():
    left, right = StratumSpec("a", {"seed": 1, "autotune": 1}, ("mask",)), StratumSpec("b", {"seed": 2}, ("bias",))
    assert left | right == StratumSpec("a, b", {"seed": 2, "autotune": 1}, ("mask", "bias"))
