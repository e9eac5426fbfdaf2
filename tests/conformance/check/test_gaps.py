"""A missing backward pass hides nothing, repeated gradients are held to the bound, and the verdict names its gaps."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch.nn import functional

from rudnn_conformance import Supports, _operations
from rudnn_conformance._cases.features import expected_features
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._cases.supports import FEATURES
from rudnn_conformance._check.batches import draw_batches, in_shard
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import SuiteRun, judge_request
from rudnn_conformance._check.results.report import Report
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention.dense.sdpa import math_backend

FOREIGN = RunSettings(foreign=True, precision="relaxed")
TRAINING = {
    "attention": (math_backend, {"queries": 5, "keys": 7, "gradients": ("q", "k", "v")}),
    "linear": (functional.linear, {"rows": (3,), "depth": 40, "cols": 40, "gradients": ("input",)}),
    "conv2d": (functional.conv2d, {"channels": 9, "filters": 40, "gradients": ("input",)}),
    "softmax": (torch.softmax, {"length": 40, "gradients": ("x",)}),
}


def verdict_on(operation, change, settings=FOREIGN, **fields):
    """Of torch's function, with `change` applied to its result."""
    suite, (right, training) = _operations.operation(operation), TRAINING[operation]
    return judge(suite, suite.case_type(**training, **fields), settings, lambda *given: change(right(*given)))


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        return out.clone()


class DeclinesBackward(ForwardOnly):
    @staticmethod
    def backward(ctx, gradient):
        raise NotImplementedError("inference only")


@torch.library.custom_op("rudnn_tests::forward_only", mutates_args=())
def forward_only_operator(out: torch.Tensor) -> torch.Tensor:
    return out.clone()


def declines_training(out):
    if out.requires_grad:
        raise NotImplementedError("inference only")
    return out


@pytest.mark.parametrize("operation", TRAINING)
@pytest.mark.parametrize("cut", [ForwardOnly.apply, forward_only_operator, torch.Tensor.detach])
def test_a_missing_backward_pass_fails_once_the_output_is_judged(operation, cut):
    mismatch = verdict_on(operation, cut).mismatch
    assert mismatch.kind == ("signature", "out", "gradient")
    assert "--no-gradients" in mismatch.hints[0]
    assert verdict_on(operation, lambda out: cut(out * math.nan)).mismatch.kind == ("bound", "out", "not finite")


@pytest.mark.parametrize("operation", TRAINING)
@pytest.mark.parametrize("decline", [DeclinesBackward.apply, declines_training])
def test_declined_gradients_are_unsupported_once_the_output_is_judged(operation, decline):
    assert verdict_on(operation, decline).outcome == "unsupported"
    assert verdict_on(operation, lambda out: decline(out * math.nan)).mismatch.kind == ("bound", "out", "not finite")


def test_an_output_that_is_wrong_only_in_training_is_judged_too():
    verdict = verdict_on("softmax", lambda out: DeclinesBackward.apply(out + out.requires_grad))
    assert verdict.mismatch.check == "bound"


def drifting(factor):
    """Multiplies the gradient by `factor` in the second backward pass."""
    passes = itertools.count()

    def change(out):
        if out.requires_grad:
            out.register_hook(lambda gradient: gradient * (factor if next(passes) == 1 else 1))
        return out

    return change


@pytest.mark.parametrize("operation", TRAINING)
def test_repeated_gradients_are_held_to_the_bound_and_only_rudnns_to_their_bits(operation):
    twice = {"law": "repeat"} if operation == "attention" else {"again": True}
    assert verdict_on(operation, drifting(1 + 2**-23), **twice).outcome == "passed"
    assert verdict_on(operation, drifting(1 + 2**-23), RunSettings(), **twice).mismatch.check == "law"
    mismatch = verdict_on(operation, drifting(1.01), **twice).mismatch
    assert mismatch.check == "law"
    assert mismatch.message.startswith(("in a second backward pass, d", "in the same call again, d"))


def softmax_suite(**cases):
    suite = _operations.named("softmax")
    strata = [Stratum.fixed(name, suite.case_type(**fields)) for name, fields in cases.items()]
    return dataclasses.replace(suite, strata=lambda _: strata)


def plain_only(x, dim):
    if dim != -1 or x.dtype != torch.float32 or x.requires_grad or not x.is_contiguous():
        raise NotImplementedError
    return x.softmax(dim)


SOME_CASES = softmax_suite(
    plain={},
    axis={"dim": 0},
    half={"dtype": "float16"},
    training={"gradients": ("x",)},
    gaps={"others": (2,), "x_layout": Layout(gaps=(0, 1))},
)


def test_the_verdict_counts_what_was_left_out_and_names_what_was_never_checked():
    report = run_suite(SOME_CASES, FOREIGN, plain_only)
    assert report.passed
    assert report.verdict().startswith(
        "PASSED: 1 case. Other cases: 4 unsupported. Never checked: dim, mask, scale, ranks, empty, gradients, float16,"
    )


@pytest.mark.parametrize(
    ("declared", "feature"),
    [
        ({"features": ["dim", "causal"]}, "dim"),  # softmax has no use for the second
        ({"features": ["mask"]}, "mask"),
        ({"dtypes": ["float32", "float16"]}, "float16"),
        ({"gradients": True}, "gradients"),
        ({"layouts": ["sliced"]}, "sliced layout"),
    ],
)
def test_what_was_declared_and_never_checked_is_no_pass(declared, feature):
    report = run_suite(SOME_CASES, dataclasses.replace(FOREIGN, supports=Supports(**declared)), plain_only)
    assert not report.passed and not report.failures
    assert report.verdict().startswith("INCOMPLETE")
    assert f"Declared but never checked: {feature}." in report.verdict()
    assert "passed" not in {series.outcome for series in report.all_series()}


def test_a_declared_head_size_that_is_always_declined_is_no_pass():
    def only_32(q, k, v):
        if q.shape[-1] != 32:
            raise NotImplementedError
        return math_backend(q, k, v)

    suite = _operations.operation("attention")
    strata = [Stratum.fixed(str(size), suite.case_type(head_size=size)) for size in (32, 64)]
    settings = dataclasses.replace(FOREIGN, supports=Supports(head_sizes=[32, 64]))
    report = run_suite(dataclasses.replace(suite, strata=lambda _: strata), settings, only_32)
    assert "Declared but never checked: head size 64." in report.verdict()


def test_a_shard_does_not_answer_for_what_lies_in_another():
    settings = dataclasses.replace(FOREIGN, supports=Supports(features=["dim"], dtypes=["float32", "float16"]))
    suite_run, batches = SuiteRun("softmax", settings), in_shard(draw_batches(SOME_CASES, settings), (1, 2))
    report = Report({"softmax": suite_run}, batches, is_shard=True)
    checker = Checker(lambda request: judge_request(request, SOME_CASES, torch.softmax))
    for batch in batches:
        report.add(batch, checker.run(suite_run, batch))
    assert report.verdict().startswith("PASSED: 1 case. Tightest")


def test_copying_supports_declares_nothing_more():
    assert dataclasses.replace(Supports(layouts=[]), gradients=False).explicit == {"layouts"}


@pytest.mark.parametrize("operation", TRAINING)
def test_a_quick_run_sends_every_feature(operation):
    def declines(*given, mask=None, scale=None, **options):
        raise NotImplementedError

    suite = _operations.operation(operation)
    settings = dataclasses.replace(FOREIGN, supports=Supports(features=FEATURES, dtypes="float32", gradients=False))
    cases = (batch.draws[0].case for batch in draw_batches(suite, settings))
    sent = {name for case in cases for name in judge(suite, case, settings, declines).features}
    assert expected_features(suite.features, settings.supports, sent).keys() <= sent
