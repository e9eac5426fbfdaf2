"""A fault that sends several lines of a kernel out of bounds is one finding."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

from rudnn_conformance import Supports, _operations
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance.suite import Layout, RunSettings, Stratum

pytestmark = pytest.mark.kernels

SDPA = _operations.operation("attention")
SETTINGS = RunSettings(foreign=True, precision="relaxed", supports=Supports(dtypes="float32", gradients=False))
GAPS = Layout(gaps=(0, 0, 1, 16))


@triton.jit
def copy(source, target, stride, count, WHOLE: tl.constexpr):
    rows, cols = tl.arange(0, 8)[:, None], tl.arange(0, 16)
    if WHOLE:
        tile = tl.load(source + rows * stride + cols)
    else:
        tile = tl.load(source + rows * stride + cols, rows < count, 0.0)
    tl.store(target + rows * 16 + cols, tile, rows < count)


@triton.jit
def copy_again(source, target, stride, count, WHOLE: tl.constexpr):
    rows, cols = tl.arange(0, 8)[:, None], tl.arange(0, 16)
    tile = tl.load(source + rows * stride + cols)
    tl.store(target + rows * 16 + cols, tile, rows < count)


def copied(tensor, stride, whole, kernel=copy):
    kernel[(1,)](tensor, target := torch.empty(tensor.shape), stride, tensor.shape[2], whole)
    return target


def swapping(q, k, v):
    k, v = (copied(tensor, other.stride(2), k.shape[2] == 8) for tensor, other in ((k, v), (v, k)))
    return (q @ k.mT / 4).softmax(-1) @ v


def unmasked(q, k, v):
    return (q @ copied(k, k.stride(2), True, copy if q.shape[2] == 1 else copy_again).mT / 4).softmax(-1) @ v


def failures_of(subject, *cases):
    strata = [Stratum.fixed(str(fields), SDPA.case_type(**fields)) for fields in cases]
    return run_suite(dataclasses.replace(SDPA, strata=lambda _: strata), SETTINGS, subject).failures


def test_swapped_strides_are_named_once():
    cases = [{"keys": keys, layout: GAPS} for keys in (3, 8) for layout in ("k_layout", "v_layout")]
    (finding,) = failures_of(swapping, *cases)
    assert finding.mismatch.out_of_bounds
    assert finding.mismatch.hints == ("K's and V's strides are swapped.",)


def test_a_line_that_two_kernels_share_is_listed_once_and_blames_no_strides():
    (finding,) = failures_of(unmasked, {"keys": 3, "k_layout": GAPS}, {"queries": 2, "keys": 5, "k_layout": GAPS})
    assert finding.mismatch.out_of_bounds and not finding.mismatch.hints
