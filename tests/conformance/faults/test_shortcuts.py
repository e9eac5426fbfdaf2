"""The quick profile catches a wrong shortcut at any seed, and lets a sound function through."""

import functools

import pytest

from rudnn_conformance import Supports
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.search import draw_cases
from rudnn_conformance._faults import catalogue
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention import SDPA

FAMILIES = {"a tile": "a few rows look", "16 tile": "a few rows look", "cache": "cache that grows", "V": "packed as"}
SETTINGS = RunSettings(foreign=True, precision="relaxed")


@functools.cache
def strata(settings):
    return list(SDPA.strata(settings))


def cases(families, seed, settings=SETTINGS):
    chosen = [stratum for stratum in strata(settings) if any(words in stratum.name for words in families)]
    assert chosen
    return (draw.case for stratum in chosen for draw in draw_cases(stratum, stratum.count, seed, SDPA.name))


@pytest.mark.parametrize("name", [fault.name for fault in SDPA.faults.by_kind["shortcuts"]])
def test_a_wrong_shortcut_is_caught_at_each_seed(name):
    subject = catalogue.by_name()[name]
    family = next(strata for words, strata in FAMILIES.items() if words in name)
    for seed in range(3):
        subject.forget()
        with subject.active() as function:
            verdicts = (judge(SDPA, case, SETTINGS, function, explain=False) for case in cases([family], seed))
            alarm = next((verdict.mismatch for verdict in verdicts if verdict.mismatch), None)
        assert alarm and alarm.check in ("bound", "law"), seed


def test_eager_attention_raises_no_alarm():
    eager = SDPA.faults.eager
    assert {judge(SDPA, case, SETTINGS, eager, classify=False).outcome for case in cases(FAMILIES.values(), 0)} == {
        "passed"
    }


def test_packed_operands_keep_to_the_declared_layouts():
    settings = RunSettings(foreign=True, supports=Supports(layouts=[], dtypes="float16"))
    buffers = []

    def subject(q, k, v, **options):
        assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in (q, k, v))
        buffers.append(len({tensor.untyped_storage().data_ptr() for tensor in (q, k, v)}))
        return SDPA.peers["torch math"](q, k, v, **options)

    found = cases(["packed as", "cache that grows"], 0, settings)
    assert {judge(SDPA, case, settings, subject).outcome for case in found} == {"passed"}
    assert set(buffers) == {1, 2, 3}
