import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis.strategies import SearchStrategy

from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._devices.conditions import tensor_defaults
from rudnn_conformance._devices.poison import poisoned_allocations
from rudnn_conformance._judging import comparisons
from rudnn_conformance._judging.judge import judge
from rudnn_reference import Ball


def twice_rounded(x, y):
    return x * 3 * y / 3


def test_a_correct_subject_passes_close_to_its_bound(toy_verdict):
    verdict = toy_verdict(torch.mul, dtype="bfloat16")
    assert (verdict.outcome, verdict.classes, verdict.elements) == ("passed", {"strict", "relaxed"}, 256)
    assert 0.9 < verdict.worst_ratio <= 1
    assert 0 < verdict.rms_error < 2**-8


@pytest.mark.parametrize(("required", "outcome"), [("strict", "failed"), ("relaxed", "passed")])
def test_the_tightest_class_is_named_whichever_is_required(toy_verdict, required, outcome):
    verdict = toy_verdict(twice_rounded, required, dtype="bfloat16")
    assert (verdict.outcome, verdict.classes) == (outcome, {"relaxed"})


@pytest.mark.parametrize(("required", "outcome"), [("strict", "failed"), ("relaxed", "passed")])
def test_failing_a_strict_only_case_costs_only_the_strict_class(toy_verdict, required, outcome):
    verdict = toy_verdict(lambda x, y: x * math.nan, required, overflows=True)
    assert (verdict.outcome, verdict.classes) == (outcome, {"relaxed"})


def test_a_failure_names_the_worst_element(toy_verdict):
    def one_wrong(x, y):
        out = x * y
        out[70, 3] += 1
        return out

    mismatch = toy_verdict(one_wrong, rows=130).mismatch
    assert mismatch.worst.index == (70, 3)
    assert mismatch.worst.got == pytest.approx(mismatch.worst.expected + 1)
    assert "1 of 2080 elements" in mismatch.message
    heat = torch.tensor(mismatch.heat_map.cells)
    assert mismatch.heat_map.step == (4, 1)
    assert (heat > 1).nonzero().tolist() == [[17, 3]]


def test_a_known_mistake_is_named_only_where_it_fits(toy_verdict):
    assert toy_verdict(lambda x, y: -x * y).mismatch.hints == ("The sign is flipped.",)
    assert toy_verdict(lambda x, y: 2 * x * y).mismatch.hints == ()


def writes_past_the_row(x, y):
    x.as_strided((1,), (1,), x.storage_offset() + x.shape[1]).zero_()
    return x * y


def leaves(x, y):
    raise SystemExit(0)


@pytest.mark.parametrize(
    ("subject", "kind"),
    [
        (lambda x, y: torch.empty_like(x), ("bound", "out", "not finite")),
        (lambda x, y: x.mul_(y), ("memory", "x", "")),
        (writes_past_the_row, ("memory", "x", "")),
        (lambda x, y: (x * y).double(), ("signature", "out", "dtype")),
        (lambda x, y: (x * y)[None], ("signature", "out", "shape")),
        (lambda x, y: None, ("signature", "out", "type")),
    ],
)
def test_kinds_of_failure(toy_verdict, subject, kind):
    assert toy_verdict(subject, layout=Layout(gaps=(0, 1))).mismatch.kind == kind


def test_a_subject_that_exits_fails(toy_verdict):
    assert toy_verdict(leaves).mismatch.check == "exception"


def refused_by_torch(x, y):
    return torch.nn.functional.dropout(x, 2)


def wrapped(x, y):
    try:
        refused_by_torch(x, y)
    except ValueError as error:
        raise RuntimeError("as Triton does") from error


@pytest.mark.parametrize("subject", [refused_by_torch, wrapped])
def test_an_exception_quotes_the_innermost_line_of_their_code(toy_verdict, subject):
    place = f"test_trial.py:{refused_by_torch.__code__.co_firstlineno + 1}"
    assert toy_verdict(subject).mismatch.message.endswith(f"(at {place})\n    return torch.nn.functional.dropout(x, 2)")


def test_only_a_foreign_subject_may_decline(toy_verdict):
    def declines(x, y):
        raise NotImplementedError("no thanks")

    assert (toy_verdict(declines).outcome, toy_verdict(declines).reason) == ("unsupported", "no thanks")
    assert toy_verdict(declines, foreign=False).outcome == "failed"


def raises_again(x, y):
    try:
        return x.to("meta").cpu()
    except NotImplementedError as error:
        raise error


@pytest.mark.parametrize(
    "subject",
    [
        lambda x, y: x.to("meta").cpu(),
        raises_again,
        lambda x, y: torch.nn.Module()(x),
        lambda x, y: SearchStrategy().do_draw(None),
    ],
    ids=["torch's native code", "passed on", "torch's Python", "another installed package"],
)
def test_what_other_code_does_not_implement_is_no_refusal(toy_verdict, subject):
    mismatch = toy_verdict(subject).mismatch
    assert mismatch.check == "exception"
    assert mismatch.message.startswith("NotImplementedError")
    assert "your own code" in mismatch.hints[0]


def test_an_installed_function_may_decline(toy_verdict):
    assert toy_verdict(partial(SearchStrategy.do_draw)).outcome == "unsupported"


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: torch.empty(5, dtype=torch.bfloat16),
        lambda x: torch.empty_like(x.T),
        lambda x: x.new_empty(3),
        lambda x: torch.empty_strided((3, 2), (1, 5)),
        lambda x: torch.zeros(2).resize_(9)[2:],
    ],
)
def test_fresh_tensors_hold_nan_in_backward_passes_too(allocate):
    x, fresh = torch.ones(4, 2, requires_grad=True), []
    x.register_hook(lambda gradient: fresh.append(allocate(gradient)))
    with poisoned_allocations():
        fresh.append(allocate(x))
        x.sum().backward()
        assert torch.empty(3, dtype=torch.int32).tolist() == [2**31 - 1] * 3
        assert torch.ones(2).resize_(9)[:2].tolist() == [1, 1]
    assert [bool(tensor.isnan().all()) for tensor in fresh] == [True, True]
    assert not torch.empty(2**24).isnan().all()  # fresh pages


def test_torch_is_left_as_it_was_found(toy_verdict):
    def state():
        backends = torch.backends
        return torch.are_deterministic_algorithms_enabled(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32

    before, during = state(), []
    toy_verdict(lambda x, y: during.append(state()))
    assert during == [(False, False, False)]
    assert state() == before


def test_the_users_tensor_defaults_reach_the_subject_but_not_the_suite(toy_suite):
    def check(case, trial):
        seen.append(torch.empty(0))
        with trial.running():
            seen.append(trial.subject())
        trial.require(len(seen) == 2, "call", "is missing")

    seen = []
    with tensor_defaults(torch.device("meta"), torch.bfloat16), torch.inference_mode():
        judge(replace(toy_suite, check=check), toy_suite.case_type(), RunSettings(), lambda: torch.empty(0))
    assert [(tensor.device.type, tensor.dtype) for tensor in seen] == [("cpu", torch.float32), ("meta", torch.bfloat16)]
    assert not any(tensor.is_inference() for tensor in seen)


@pytest.mark.parametrize(
    ("got", "mid", "rad", "passes"),
    [
        (math.nan, 1.0, math.inf, False),
        (math.nan, math.nan, 0.0, True),
        (1.0, math.nan, 0.0, False),
        (-0.0, 0.0, 0.0, True),
        (1e-7, 0.0, 0.0, False),
        (math.inf, math.inf, 0.0, True),
        (-math.inf, math.inf, 0.0, False),
        (math.inf, 65000.0, 1000.0, True),
        (-math.inf, 65000.0, 1000.0, False),
        (math.inf, 1.0, 1000.0, False),
    ],
)
def test_special_values_against_a_bound(got, mid, rad, passes):
    ball = Ball(*(torch.tensor(value, dtype=torch.float64) for value in (mid, rad, 0.0)))
    result = torch.tensor(got, dtype=torch.float16)
    mismatch = comparisons.worst_mismatch("bound", "out", result, ball, comparisons.error_ratios(result, ball))
    assert (mismatch is None) == passes


def test_exact_means_equal_zeros_and_nans_but_nothing_else():
    values = torch.tensor([0.0, math.nan, 1.0])
    assert comparisons.exact_mismatch("out", values, torch.tensor([-0.0, -math.nan, 1.0]), "exact") is None
    assert comparisons.exact_mismatch("out", values, values * (1 + 2**-23), "exact").worst.index == (2,)
    large = torch.tensor([2**60])
    assert comparisons.exact_mismatch("out", large, large + 1, "exact") is not None


def test_a_bound_above_every_value_counts_as_too_wide():
    mid = torch.tensor([0.1, 0.2, 0.0], dtype=torch.float64)
    assert comparisons.count_wide(Ball(mid, torch.tensor([0.01, 0.3, math.inf]).double(), mid)) == 2
