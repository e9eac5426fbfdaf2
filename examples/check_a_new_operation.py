"""Check a Triton kernel for an operation that rudnn does not know: RMSNorm. Run this file, or, to keep a record:

rudnn check --operation examples/check_a_new_operation.py:RMS_NORM --subject examples/check_a_new_operation.py:rms_norm
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from hypothesis.strategies import sampled_from

from rudnn_conformance import check
from rudnn_conformance.suite import Case, Layout, Operation, RunSettings, Stratum, Trial, strategies
from rudnn_reference import Ball, Precision


@triton.jit
def _rms_norm(x, weight, out, row_stride, col_stride, width, eps, TILE: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        cols = start + tl.arange(0, TILE)
        values = tl.load(x + row * row_stride + cols * col_stride, cols < width, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / width + eps)
    for start in range(0, width, TILE):
        cols = start + tl.arange(0, TILE)
        normal = tl.load(x + row * row_stride + cols * col_stride, cols < width, 0.0).to(tl.float32) * scale
        tl.store(out + row * width + cols, normal * tl.load(weight + cols, cols < width, 0.0), cols < width)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    out = x.new_empty(x.shape)
    _rms_norm[(len(x),)](x, weight, out, *x.stride(), x.shape[1], eps, TILE=256)
    return out


def model(x: torch.Tensor, weight: torch.Tensor, eps: float, precision: Precision) -> Ball:
    """Each step widens the bound by what float32 may lose in it. No tolerance is chosen anywhere."""
    values = Ball.exact(x)
    normal = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    normal = precision.intermediate(normal, x.dtype)  # eager code rounds here, which only the relaxed class allows
    return (normal * Ball.exact(weight)).stored(x.dtype)


@dataclass(frozen=True, kw_only=True)
class RmsNormCase(Case):
    """The defaults are the plainest case. A failure shrinks towards it, and is shown by how it differs."""

    rows: int = 1
    width: int = 1
    magnitude: float = 1.0
    eps: float = 1e-6
    layout: Layout = Layout()


def strata(settings: RunSettings) -> Iterator[Stratum]:
    """The kinds of case that every run must reach."""
    sizes = {"rows": strategies.between(1, 5), "width": strategies.lengths(1, 600)}
    cases = partial(strategies.cases, RmsNormCase, settings, **sizes)
    yield Stratum("any", cases(), count=30)
    yield Stratum("long rows", cases(width=strategies.between(2000, 5000)), count=6)
    yield Stratum("layouts", cases(layout=strategies.layouts(2, settings.supports.layouts)), count=30)
    yield Stratum("eps matters", cases(magnitude=sampled_from([1e-3, 0.0]), eps=sampled_from([1e-6, 1e-5])), count=12)
    yield Stratum("squares past float16", cases(magnitude=1000.0), count=12)
    for dtype in settings.supports.dtypes:  # the dashboard follows the error of these over time
        sample = RmsNormCase(dtype=dtype, rows=32, width=500, statistical=True)
        yield Stratum.fixed(f"32 × 500, {dtype}", sample, tracked=True)


def check_case(case: RmsNormCase, trial: Trial) -> None:
    x = trial.place("x", trial.values.normal("x", (case.rows, case.width)) * case.magnitude, case.layout)
    weight = trial.place("weight", trial.values.normal("weight", (case.width,)))
    trial.check_call(x, weight, eps=case.eps)


RMS_NORM = Operation("rms_norm", RmsNormCase, strata, check_case, model=model)

if __name__ == "__main__":
    report = check(RMS_NORM, rms_norm, precision="strict")
    print(report)
    sys.exit(0 if report.passed else 1)
