"""A NaN is put down to the kernel line that made it, and not to a harmless one."""

import dataclasses
import math

import pytest
import torch
import triton
import triton.language as tl

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._check import requests
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import CaseRequest, SuiteRun, judge_request

pytestmark = pytest.mark.kernels

FOREIGN = RunSettings(foreign=True, precision="relaxed")
SOFTMAX = _operations.named("softmax")


@triton.jit
def weigh(x, weights, length, FAULT: tl.constexpr):
    offsets = tl.arange(0, 32)
    inside = offsets < length
    row = tl.load(x + offsets, inside, -float("inf")).to(tl.float32)
    harmless = row * 0.0
    shifted = tl.where(inside, row + harmless - tl.max(row), -float("inf"))
    if FAULT == "root":
        first = tl.sqrt(shifted - 1)
        second = tl.log(shifted - 1)
        shifted = tl.where(offsets == 1, (second + first) * second, shifted)
    tl.store(weights + offsets, tl.exp(shifted), inside & ((offsets != 1) | (FAULT != "gap")))


@triton.jit
def normalise(weights, out, length, FAULT: tl.constexpr):
    offsets = tl.arange(0, 32)
    row = tl.load(weights + offsets, offsets < length, 0.0).to(tl.float32)
    total = tl.sum(row)
    if FAULT == "product":
        tile = tl.zeros((16, 32), tl.float32) + tl.where(offsets == 0, float("inf"), row)[None, :]
        total += tl.sum(tl.dot(tile, tl.zeros((32, 16), tl.float32)))
    tl.store(out + offsets, row / total, offsets < length - (FAULT == "unwritten"))


def softmax_with(fault, then=lambda out: out):
    def softmax(x, dim):
        weights, out = torch.empty_like(x), torch.empty_like(x)
        weigh[(1,)](x, weights, x.shape[-1], fault)
        normalise[(1,)](weights, out, x.shape[-1], fault)
        return then(out)

    return softmax


def message_on(subject, settings=FOREIGN, **fields):
    request = CaseRequest(SuiteRun("softmax", settings), SOFTMAX.case_type(length=5, **fields), traced=True)
    return judge_request(request, SOFTMAX, subject).mismatch.message


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "words", "source"),
    [
        ("root", "the NaN was first made at test_nan_origin.py:", "tl.sqrt(shifted - 1)"),
        ("product", "the NaN was first made at", "tl.dot(tile"),
        ("gap", "the NaN was loaded from `weights` at", "row = tl.load(weights"),
        ("unwritten", "no kernel stored a NaN", ""),
    ],
)
def test_the_nan_that_reached_the_result_is_named(dtype, fault, words, source):
    message = message_on(softmax_with(fault), dtype=dtype)
    assert words in message and source in message, message
    assert "harmless" not in message


def test_a_nan_is_followed_through_torch_code_that_wipes_its_payload():
    message = message_on(softmax_with("root", lambda out: torch.where(out.isnan(), math.nan, out)))
    assert "the NaN was first made at" in message and "tl.sqrt" in message


def test_a_function_without_kernels_gets_no_line():
    assert "\n" not in message_on(lambda x, dim: x * math.nan)


def test_an_emulated_nan_is_traced_in_the_interpreter():
    message = message_on(softmax_with("root"), dataclasses.replace(FOREIGN, device="sm_90"))
    assert "in the interpreter, the NaN was first made at" in message and "tl.sqrt" in message


def test_a_run_traces_only_its_findings_and_lists_one_line_once(monkeypatch):
    cases = [{"length": 1}, {"length": 5, "regime": "wide"}, {"length": 5, "dtype": "float16"}]
    strata = [Stratum.fixed(str(fields), SOFTMAX.case_type(**fields)) for fields in cases]
    traces, traced = [], requests.traced
    monkeypatch.setattr(requests, "traced", lambda *given: traces.append(given) or traced(*given))
    report = run_suite(dataclasses.replace(SOFTMAX, strata=lambda _: strata), FOREIGN, softmax_with("root"))
    assert report.total().outcomes == {"passed": 1, "failed": 2}
    assert len(traces) == 2
    assert str(report).count("tl.sqrt") == len(report.failures) == 1
