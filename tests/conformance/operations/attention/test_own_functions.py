"""The suites of rudnn's own attention functions pass the real kernels, and fail them once an option is lost."""

import math

import pytest

from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention import DECODE, MERGE, OPTIONS, PAGED, PREPARED, VARLEN

pytestmark = pytest.mark.kernels


def cases_of(suite, stratum):
    return [
        draw.case
        for batch in draw_batches(suite, RunSettings())
        if batch.stratum.name == stratum
        for draw in batch.draws
    ]


def without(name):
    return lambda right, *arguments, **options: right(*arguments, **options | {name: None})


def in_base_2(right, *arguments, **options):
    out, lse = right(*arguments, **options)
    return out, lse / math.log(2)


def cut_to_the_hints(right, q, k, v, cu_q, cu_k, most_q, most_k, **options):
    return right(q, k, v, cu_q, cu_k.clamp(max=most_k), most_q, most_k, **options)


def spoiled_by_nan(right, q, k, v, *rest, **options):
    out, lse = right(q, k, v, *rest, **options)
    return out + 0 * v.sum(), lse


FAULTS = [
    (VARLEN, "max_seqlen too small", cut_to_the_hints),
    (DECODE, "NaN behind the window", spoiled_by_nan),
    (
        MERGE,
        "both gradients beside +inf",
        lambda right, outputs, lses: right(outputs, [x.clamp(max=1e30) for x in lses]),
    ),
    (OPTIONS, "every option", without("softcap")),
    (OPTIONS, "window on one side", without("window")),
    (OPTIONS, "key lengths, lower right", without("key_lengths")),
    (PREPARED, "prepared: holes", without("mask")),
    (DECODE, "every option", without("alibi_slopes")),
    (VARLEN, "every option", without("window")),
    (PAGED, "every option", without("sinks")),
    (
        PAGED,
        "pages of 16",
        lambda right, q, k, v, *rest, **options: right(q, k, v.flip(0), *rest, **options),
    ),
    (MERGE, "both gradients", lambda right, outputs, lses: right(outputs, [lse.detach() for lse in lses])),
]


@pytest.mark.parametrize(
    ("suite", "stratum", "faulty"), FAULTS, ids=[f"{suite.name}: {name}" for suite, name, _ in FAULTS]
)
def test_the_kernel_passes_and_the_fault_does_not(suite, stratum, faulty):
    (case,) = cases_of(suite, stratum)
    assert judge(suite, case, RunSettings()).outcome == "passed"
    verdict = judge(
        suite,
        case,
        RunSettings(),
        lambda *arguments, **options: faulty(suite.subject, *arguments, **options),
        explain=False,
    )
    assert verdict.outcome == "failed" and verdict.mismatch.check == "bound"


def test_reading_another_page_for_a_missing_one_fails():
    def clamping(q, k, v, table, *rest, **options):
        return PAGED.subject(q, k, v, table.clamp(0, len(k) - 1), *rest, **options)

    (case,) = cases_of(PAGED, "one page missing")
    assert judge(PAGED, case, RunSettings()).outcome == "passed"
    assert "raised no ValueError" in judge(PAGED, case, RunSettings(), clamping).mismatch.message


def test_an_lse_in_base_2_is_named():
    (case,) = cases_of(OPTIONS, "lower right")
    verdict = judge(
        OPTIONS, case, RunSettings(), lambda *arguments, **options: in_base_2(OPTIONS.subject, *arguments, **options)
    )
    assert verdict.mismatch.hints == ("The LSE is in base 2, not base e.",)
