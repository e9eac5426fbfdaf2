"""What the probe kernels share. They move data with plain loads and stores, so that a fault shows in its own suite."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rudnn.runtime import Plan, Value, launch
from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.shared.stratum_specs import Cases
from rudnn_conformance.suite import Case, RunSettings, Trial, strategies
from rudnn_reference import Ball

_PLAN = Plan(rows=16, cols=16, stages=1)  # a probe's tiles are its own arguments


@triton.jit
def get(blocks: Value, number: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
    """Block `number` of a contiguous (..., rows, cols) tensor."""
    return tl.load(blocks + (number * rows + tl.arange(0, rows)[:, None]) * cols + tl.arange(0, cols)[None, :])


@triton.jit
def put(blocks: Value, number: Value, values: Value) -> None:
    """Store a block of one or two axes as block `number` of a contiguous tensor."""
    cells = tl.reshape(tl.arange(0, values.numel), values.shape)
    tl.store(blocks + number * values.numel + cells, values.to(blocks.dtype.element_ty))


def cases_of(case_type: type[Case], settings: RunSettings, **usual: Any) -> Cases:
    """Draws the `usual` fields, unless a stratum gives others."""
    return partial(strategies.cases, case_type, settings, **usual)


def run(trial: Trial, kernel: Any, *arguments: Any, programs: int = 1) -> None:
    with trial.running():
        launch(kernel, (programs,), _PLAN, *arguments)


def refuses(trial: Trial, name: str, kernel: Any, *arguments: Any, saying: str) -> None:
    """The probe must fail to build, with these words."""
    if trial.compile_only:
        return
    with trial.running():
        error = error_of(lambda: launch(kernel, (1,), _PLAN, *arguments), Exception)
    reasons = []
    while error is not None:  # the compiler wraps it once for each call that it was inside
        reasons.append(str(error))
        error = error.__cause__
    trial.require(any(saying in reason for reason in reasons), name, f"was not refused with {saying!r}", check="exact")


def error_of(action: Callable[[], object], kind: type[BaseException]) -> BaseException | None:
    try:
        action()
    except kind as error:
        return error
    return None


def output(trial: Trial, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor for a probe to fill. What it leaves out stays NaN, or else −1."""
    unwritten = math.nan if dtype.is_floating_point else -1
    return trial.place(name, torch.full(tuple(shape), unwritten, dtype=dtype), writable=True)


def hold(trial: Trial, got: Mapping[str, Tensor], balls: Mapping[str, Ball]) -> None:
    """Components have one precision class, and their probes store everything as float32."""
    got = {name: result.cpu() for name, result in got.items()}
    trial.bounded(got, lambda _: balls, dtypes=dict.fromkeys(got, torch.float32))


def awkward(values: Values, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Values of `dtype` that casts and tests for zero get wrong: zeros of both signs, ties, and the extremes."""
    plain = values.normal(name, shape)
    if not dtype.is_floating_point:
        whole = (plain * 1.5).round()
        return whole.long().to(dtype) * 256 if dtype == torch.int32 else whole.long().to(dtype)
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    special = torch.tensor([*ties, 1e-30, -1e-6, 65520, -1e30, math.inf, -math.inf, math.nan, *[0.0, -0.0] * 5])
    picked = special[values.integers(f"{name} specials", shape, 0, len(special) - 1)]
    return plain.where(values.booleans(f"{name} is plain", shape, 0.3), picked).to(dtype)


def triton_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))
