"""The suites of rudnn's own attention functions pass the real kernels, and fail them once an option is lost."""

import math

import pytest

from rudnn_conformance._engine.batches import draw_batches
from rudnn_conformance._engine.judge import judge
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._suites.attention import DECODE, MERGE, OPTIONS, PAGED, PREPARED, VARLEN

pytestmark = pytest.mark.kernels


def cases_of(suite, stratum):
    return [
        draw.case for batch in draw_batches(suite, Scope()) if batch.stratum.name == stratum for draw in batch.draws
    ]


def without(name):
    return lambda right, *arguments, **options: right(*arguments, **options | {name: None})


def in_base_2(right, *arguments, **options):
    out, lse = right(*arguments, **options)
    return out, lse / math.log(2)


FAULTS = [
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
        lambda right, q, k, v, table, *rest, **options: right(q, k, v, table.flip(0), *rest, **options),
    ),
    (MERGE, "both gradients", lambda right, outputs, lses: right(outputs, [lse.detach() for lse in lses])),
]


@pytest.mark.parametrize(
    ("suite", "stratum", "faulty"), FAULTS, ids=[f"{suite.name}: {name}" for suite, name, _ in FAULTS]
)
def test_the_kernel_passes_and_the_fault_does_not(suite, stratum, faulty):
    (case,) = cases_of(suite, stratum)
    assert judge(suite, case, Scope()).outcome == "passed"
    verdict = judge(
        suite, case, Scope(), lambda *arguments, **options: faulty(suite.subject, *arguments, **options), explain=False
    )
    assert verdict.outcome == "failed" and verdict.mismatch.check == "bound"


def test_an_lse_in_base_2_is_named():
    (case,) = cases_of(OPTIONS, "lower right")
    verdict = judge(
        OPTIONS, case, Scope(), lambda *arguments, **options: in_base_2(OPTIONS.subject, *arguments, **options)
    )
    assert verdict.mismatch.hints == ("The LSE is in base 2, not base e.",)
