"""The strata that cross a layer's shape with types, layouts and options."""

import itertools
from dataclasses import replace

import pytest

from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.search import draw_cases
from rudnn_conformance._operations.shared.stratum_specs import pairwise_rows
from rudnn_conformance._operations.softmax.strata import layer_strata


@pytest.mark.parametrize("sizes", [(3, 5, 3, 2, 3), (1, 3), (1, 1), (2, 0, 3)])
def test_every_two_choices_meet(sizes):
    rows = pairwise_rows(sizes)
    if 0 in sizes:
        assert rows == []
        return
    for first, second in itertools.combinations(range(len(sizes)), 2):
        assert len({(row[first], row[second]) for row in rows}) == sizes[first] * sizes[second]


def test_the_seed_changes_only_the_data():
    for stratum in itertools.islice(layer_strata(RunSettings(foreign=True)), 20):
        cases = [draw_cases(stratum, 1, seed, "softmax")[0].case for seed in (0, 1)]
        assert replace(cases[0], seed=0) == replace(cases[1], seed=0)
