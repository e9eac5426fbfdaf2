"""One cause is one finding, two causes are two, and a hint holds for the whole run."""

import dataclasses
import math

import pytest
import torch

from rudnn_conformance import Supports, _operations, check
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.causes import Causes
from rudnn_conformance._check.results.junit import entries_of
from rudnn_conformance._check.results.sightings import Sighting
from rudnn_conformance._judging.verdict import Mismatch

FOREIGN = RunSettings(foreign=True)


def attention_with(*faults):
    def attention(q, k, v, attn_mask=None, is_causal=False):
        if "V at K's offset" in faults:
            offsets = torch.tensor(v.storage_offset())
            for size, stride in zip(v.shape, k.stride()[:2] + v.stride()[2:], strict=True):
                offsets = offsets[..., None] + stride * torch.arange(size)
            memory = v.as_strided((v.untyped_storage().nbytes() // 4,), (1,), 0)
            v = memory[offsets.clamp(max=len(memory) - 1)]
        scores = q @ k.mT * q.shape[-1] ** -0.5
        queries, keys = scores.shape[-2:]
        if "dS" in faults and scores.requires_grad:
            scores.register_hook(lambda gradient: gradient * 1.2)
        if "dV" in faults and v.requires_grad:
            (v := v.clone()).register_hook(lambda gradient: gradient * 1.2)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            keep = ~attn_mask if "inverted" in faults else attn_mask.roll(1, -1) if "rolled" in faults else attn_mask
            scores = scores.masked_fill(~keep, -math.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask * (math.log(2) if "log2(e)" in faults else 1)
        if is_causal:
            keep = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            if "cached keys" in faults:
                keep[:, : max(0, keys - queries)] = False
            scores = scores.masked_fill(~keep, -math.inf)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        out = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v
        return out * (1.01 if is_causal and "inflated" in faults else 1)

    return attention


def report_on(features, *faults, layouts="contiguous", gradients=False):
    supports = Supports(
        dtypes=["float32"],
        head_sizes=[16],
        features=features,
        layouts=layouts,
        gradients=gradients,
        align="lower_right",
    )
    return check(_operations.operation("attention"), attention_with(*faults), supports=supports, device="cpu")


def test_known_mistakes_at_once_are_each_listed_once_with_one_hint():
    faults = ("inverted", "log2(e)", "cached keys", "V at K's offset")
    report = report_on(["mask", "bias", "causal", "cross"], *faults, layouts=["transposed", "sliced"])
    hints = [finding.mismatch.hints for finding in report.failures]
    assert [len(some) for some in hints] == [1] * 4, report
    assert all(any(fault.removeprefix("V ") in hint for (hint,) in hints) for fault in faults), report

    listed = {finding.as_failure() for finding in report.failures}
    assert {failure for series in report.all_series() for failure in series.failures} == listed
    entries = entries_of(report, [], [])
    assert [bool(entry.failures) for entry in entries] == [tally.outcome == "failed" for _, tally in report.batches]
    assert not any("is ignored" in text for entry in entries for text in entry.failures)


def test_a_finite_causal_penalty_is_not_taken_for_no_mask():
    def attention(q, k, v, is_causal):
        penalty = torch.full((q.shape[2], k.shape[2]), -1e6).triu(1)
        return (q.double() @ k.double().mT / 4 + penalty).softmax(-1).float() @ v

    sdpa = _operations.operation("attention")
    cases = [sdpa.case_type(key_heads=3, queries=n, keys=n, scores="powers", causal=True) for n in (6, 8)]
    suite = dataclasses.replace(sdpa, strata=lambda _: [Stratum.fixed(str(case), case) for case in cases])
    (finding,) = run_suite(suite, FOREIGN, attention).failures
    assert "hidden by a finite number" in str(finding)


def test_faults_that_are_no_known_mistake_are_each_listed_once_without_a_hint():
    report = report_on(["mask", "causal", "cross"], "rolled", "inflated")
    assert sorted((finding.case.causal, bool(finding.case.mask)) for finding in report.failures) == [
        (False, True),
        (True, False),
    ], report
    assert "hint:" not in str(report)


def test_gradients_that_are_wrong_together_are_one_finding_and_one_that_is_wrong_alone_is_another():
    report = report_on([], "dS", gradients=True)
    (finding,) = report.failures
    assert {f"{finding.mismatch.output} is wrong", *finding.other_ways} == {"dq is wrong", "dk is wrong"}
    assert "also in such cases: d" in str(report)

    report = report_on(["causal"], "inflated", "dV", gradients=True)
    assert sorted((one.mismatch.output, one.case.causal) for one in report.failures) == [("dv", False), ("out", True)]


def test_a_fault_that_some_cases_show_only_in_their_sums_or_statistics_is_listed_once():
    def softmax(x):
        out = x.softmax(-1) * (1.1 if x.shape[-1] > 128 else 1)
        return out.roll(1, -1) if x.stride(-1) > 1 else out

    supports = Supports(dtypes=["bfloat16"], features=[], layouts=["strided"])
    report = check(_operations.operation("softmax"), softmax, supports=supports, device="cpu")
    assert {"bound", "law"} <= {one.mismatch.check for one in report.total().sightings if one.mismatch}
    found = [(one.mismatch.check, one.case.length > 128, one.case.gradients) for one in report.failures]
    assert sorted(found) == [("bound", False, ()), ("bound", True, ())], report


def test_a_statistical_failure_is_put_down_to_another_only_among_cases_that_fail_as_a_rule(toy_suite):
    def checks_listed(failing_rows):
        def seen(check, **fields):
            mismatch = check and Mismatch(check, "out", "wrong", "rms" if check == "statistics" else "")
            return Sighting(SuiteRun("toy", FOREIGN), toy_suite.case_type(**fields), frozenset(), mismatch)

        sightings = [seen("bound" if rows in failing_rows else None, rows=rows) for rows in range(40, 60)]
        sightings.append(seen("statistics", rows=64, statistical=True))
        findings = [sightings[0].finding, sightings[-1].finding]
        return [one.mismatch.check for one in Causes(findings, sightings).distinct]

    assert checks_listed(range(40, 60)) == ["bound"]
    assert checks_listed(range(40, 60, 2)) == ["bound", "statistics"]


def test_one_misread_layout_is_one_finding_however_it_shows_and_another_layout_is_another(toy_suite):
    stray = Mismatch("exception", "call", "stray", "OutOfBoundsError at mine.py:9", located=True, out_of_bounds=True)
    ways = [
        (Layout(step=2), "strided", stray),
        (Layout(order=(1, 0)), "strided", Mismatch("race", "call", "race", "RaceError at mine.py:11", located=True)),
        (Layout(order=(1, 0)), "strided", Mismatch("bound", "out", "unwritten", "not finite")),
        (Layout(gaps=(1, 8)), "sliced", Mismatch("memory", "x", "written to")),
    ]
    sightings = [
        Sighting(SuiteRun("toy", FOREIGN), toy_suite.case_type(rows=rows, layout=layout), frozenset([kind]), mismatch)
        for rows in (2, 3, 4, 5)
        for layout, kind, mismatch in ways
    ]
    causes = Causes([one.finding for one in sightings[:4]], sightings).distinct
    assert [(one.mismatch.check, sorted(one.other_ways)) for one in causes] == [
        ("exception", ["out is not finite", "the race check fails"]),
        ("memory", []),
    ]


def test_a_mistake_that_fits_only_small_cases_is_no_hint(toy_suite):
    report = run_suite(toy_suite, FOREIGN, lambda x, y: x * y * (-1 if x.numel() < 100 else 2))
    assert [finding.mismatch.hints for finding in report.failures] == [()]


@pytest.mark.parametrize(("rows", "hints"), [(2, ()), (64, ("The sign is flipped.",))])
def test_one_case_alone_gives_a_hint_only_if_it_is_large(toy_suite, rows, hints):
    only = Stratum.fixed("only", toy_suite.case_type(rows=rows, cols=16))
    (finding,) = run_suite(
        dataclasses.replace(toy_suite, strata=lambda _: [only]), FOREIGN, lambda x, y: -x * y
    ).failures
    assert finding.mismatch.hints == hints


def test_a_nan_is_not_put_down_to_a_mistake_that_makes_none(toy_suite):
    report = run_suite(toy_suite, FOREIGN, lambda x, y: x * y * (math.nan if x.data_ptr() % 16 else -1))
    found = [(finding.mismatch.symptom, finding.mismatch.hints) for finding in report.failures]
    assert found == [("", ("The sign is flipped.",)), ("not finite", ())]
