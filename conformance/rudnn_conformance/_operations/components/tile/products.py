"""`Tile.mma`, in each kind of tile."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn.components import Tile, TileKind
from rudnn.runtime import Value
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance._operations.components.tile.case import TileCase
from rudnn_conformance.suite import RunSettings, Stratum, Trial, strategies
from rudnn_reference import components as models

_STEPS = tl.constexpr(2)


@triton.jit
def _probe(
    out: Value,
    start: Value,
    lhs: Value,
    rhs: Value,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    kind: tl.constexpr,
) -> None:
    # The kind has to survive the operations that a kernel uses to make its accumulator.
    total = Tile.zeros(m, n, tl.float32, kind).fill_zero().copy_from(Tile.new(get(start, 0, m, n)), "acc", m, n, k)
    for step in range(_STEPS):
        total = total.mma(Tile.new(get(lhs, step, m, k)), Tile.new(get(rhs, step, k, n)))
    put(out, 0, total.values)
    put(
        out, 1, Tile.new(get(start, 0, m, n), kind).mma(Tile.new(get(lhs, 0, m, k)), Tile.new(get(rhs, 0, k, n))).values
    )


def check(case: TileCase, trial: Trial) -> None:
    m, n, k, whole = case.m, case.n, case.k, case.regime == "integers"

    def operand(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # These integers are exact in every type, but their products and sums only in float32.
        values = trial.values.integers(name, shape, -255, 255) if whole else trial.values.normal(name, shape)
        return trial.place(name, values.double(), dtype=dtype)

    start, out = operand("start", (m, n), torch.float32), probes.output(trial, "out", (2, m, n))
    lhs, rhs = (
        operand("lhs", (_STEPS.value, m, k), case.torch_dtype),
        operand("rhs", (_STEPS.value, k, n), case.torch_dtype),
    )
    probes.run(trial, _probe, out, start, lhs, rhs, m, n, k, getattr(TileKind, case.kind).value)

    totals = [models.Tile.new(start, getattr(models.TileKind, case.kind))]
    for left, right in zip(lhs, rhs, strict=True):
        totals.append(totals[-1].mma(models.Tile.new(left), models.Tile.new(right)))
    got, balls = {"mma": out[1], "mma in a loop": out[0]}, {"mma": totals[1].values, "mma in a loop": totals[-1].values}
    if whole:
        for name, result in got.items():
            trial.exact(name, result, balls[name].mid)
    else:
        probes.hold(trial, got, balls)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    side = st.sampled_from((16, 32, 64))
    cases = partial(strategies.cases, TileCase, settings, probe="products", m=side, n=side, k=side)
    shapes: dict[str, dict[str, Any]] = {
        "MMA": {},
        "REGISTER": {},
        "PLANE_VEC": {"m": 1},
        "INTERLEAVED": {"k": st.sampled_from((32, 64))},
        "AUTO": {},
    }
    for (kind, shape), dtype, regime in itertools.product(
        shapes.items(), settings.supports.dtypes, ("normal", "integers")
    ):
        yield Stratum(f"{kind} product of {regime} {dtype}", cases(**shape, kind=kind, dtype=dtype, regime=regime))
