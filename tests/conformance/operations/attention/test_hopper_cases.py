"""The cases that `rudnn check` sends to the warp-specialised kernel: that they reach it, and what they catch."""

from collections import Counter

import pytest

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.search import draw_cases
from rudnn_conformance._judging.judge import compile_case, judge

pytestmark = pytest.mark.kernels

EMULATED = RunSettings(device="sm_90")
FEWEST = {"scaled_dot_product_attention": 40, "attention_options": 15, "attention_decode": 3, "attention_mask_tiles": 1}


def drawn(suite, settings=EMULATED):
    strata = (stratum for stratum in suite.strata(settings) if stratum.name.startswith("Hopper: "))
    return [(each.name, draw.case) for each in strata for draw in draw_cases(each, each.count, 0, suite.name)]


def verdict_of(suite_name, stratum):
    suite = _operations.named(suite_name)
    return judge(suite, dict(drawn(suite))[f"Hopper: {stratum}"], EMULATED)


@pytest.mark.parametrize("name", FEWEST)
def test_every_case_reaches_the_kernel_in_the_emulator_and_on_a_gpu(name):
    suite = _operations.named(name)
    cases = drawn(suite)
    first = Counter(compile_case(suite, case, EMULATED, "sm_90", dry_run=True)[0].kernel for _, case in cases)
    assert first == {"attention_forward_hopper": len(cases)}
    assert len(cases) >= FEWEST[name]
    assert drawn(suite, RunSettings(device="cuda")) == cases
    for settings in (RunSettings(), RunSettings(device="sm_80"), RunSettings(device="sm_90", foreign=True)):
        assert drawn(suite, settings) == []


@pytest.mark.parametrize(
    ("suite", "stratum"),
    [("attention_mask_tiles", "tiles of a wide window"), ("attention_options", "whole tiles of empty rows, first")],
)
def test_the_kernel_conforms(suite, stratum):
    verdict = verdict_of(suite, stratum)
    assert verdict.outcome == "passed", verdict.mismatch or verdict.reason


def moved(line, before):
    return [(line, "pass"), (before, f"{line}; {before}")]


FAULTS = {
    "no wait for a free stage": [("mbarrier.wait(self.free.index(stage), phase ^ 1)", "pass")],
    "the phase never turns": [("unsigned // count % 2", "unsigned * 0")],
    "the wrong phase of a full stage": [("self.full.index(stage), phase)", "self.full.index(stage), phase ^ 1)")],
    "one group frees a stage for all": [("_barriers(count, readers)", "_barriers(count, 1)")],
    "no wait for Q": [("rings.queries.wait(query_turn)", "pass")],
    "no wait for K": [("rings.keys.wait(turn)\n                key", "key")],
    "no wait for V": [("rings.values.wait(turn)\n                summed", "summed")],
    "Q is released early": moved("rings.queries.release(query_turn)", "rings.values.wait(turn)\n\n"),
    # Within the loop this would do no harm: the loading warp also waits for V, which is released later.
    "the first K is released early": [
        ("rings.keys.release(turn)\n        scores", "scores"),
        ("products = warpgroup_mma(", "rings.keys.release(turn); products = warpgroup_mma("),
    ],
    "V is released early": moved("rings.values.release(turn - 1)", "summed, exponentials ="),
    "the last V is never released": [("rings.values.release(turn)", "pass")],
    "no wait for the scores": [("warpgroup_mma_wait(1, ", "warpgroup_mma_wait(2, ")],
    "no wait for the last output to leave": [("tma.store_wait(0)  #", "#")],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_synchronisation_fault_is_caught(edit_hopper_kernel, fault):
    edit_hopper_kernel(*FAULTS[fault])
    verdict = verdict_of("attention_mask_tiles", "tiles of a wide window")
    assert verdict.outcome == "failed"
    assert verdict.mismatch.check in ("wait", "race", "deadlock"), verdict.mismatch
