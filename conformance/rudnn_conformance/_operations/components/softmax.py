"""The online softmax step against its model, and against a softmax of the whole row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st
from torch import Tensor

from rudnn import components
from rudnn.components import MaskTile, SoftmaxState, Tile
from rudnn.runtime import Value
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance._operations.shared.softmax_rows import PATTERNS, REGIMES, scores, visible
from rudnn_conformance.suite import Case, RunSettings, Stratum, Trial
from rudnn_conformance.suite.strategies import between
from rudnn_reference import Ball
from rudnn_reference import components as models
from rudnn_reference.parts import softmax_weights

_RESULTS = ("weights", "maximum", "total", "alpha", "log_sum_exp")


@dataclass(frozen=True, kw_only=True)
class StepCase(Case):
    """`dtype` is that of the weights."""

    tile: tuple[int, int] = (8, 16)
    steps: int = 1
    regime: str = "normal"
    score_type: str = "float32"
    hidden: str = ""  # the pattern of hidden scores
    mask: bool = False  # they are hidden by a mask, and hold NaN; else they are −inf
    factor: float | None = None
    unit: float = 1.0

    def config(self, side: ModuleType) -> Any:
        return side.MaskConfig(side.MaskLayout(*self.tile), materialized=True)


@triton.jit
def _probe(
    weights_out: Value,
    rowwise_out: Value,
    scores: Value,
    hidden: Value,
    steps: Value,
    factor: Value,
    unit: Value,
    config: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    rows: tl.constexpr = config.layout.rows
    cols: tl.constexpr = config.layout.cols
    state = SoftmaxState.new(rows, unit)
    mask = MaskTile.new(None, config)
    for step in range(steps):
        if hidden is not None:
            mask = mask.update((0, step * cols), Tile.new(get(hidden, step, rows, cols)))
        tile = Tile.new(get(scores, step, rows, cols))
        weights, state, alpha = tile.softmax(None if hidden is None else mask, state, factor, dtype)
        put(weights_out, step, weights.values)
        put(rowwise_out, 4 * step, state.maximum.values)
        put(rowwise_out, 4 * step + 1, state.total.values)
        put(rowwise_out, 4 * step + 2, alpha.values)
        put(rowwise_out, 4 * step + 3, state.log_sum_exp().values)


def check(case: StepCase, trial: Trial) -> None:
    (rows, cols), score_type = case.tile, getattr(torch, case.score_type)
    shape = (rows, case.steps * cols)
    keep = visible(case.hidden, shape, trial.values) if case.hidden else torch.ones(shape, dtype=torch.bool)
    row_scores = scores(case.regime, shape, score_type, trial.values).to(score_type)

    def tiles(name: str, matrix: Tensor) -> Tensor:
        return trial.place(name, matrix.unflatten(1, (case.steps, cols)).transpose(0, 1))

    given = tiles("scores", row_scores.where(keep, math.nan if case.mask else -math.inf))
    hidden = tiles("hidden", ~keep) if case.mask else None
    weights, rowwise = probes.output(trial, "weights", given.shape), probes.output(trial, "rows", (case.steps, 4, rows))
    constants = (case.config(components), probes.triton_type(case.torch_dtype))
    probes.run(trial, _probe, weights, rowwise, given, hidden, case.steps, case.factor, case.unit, *constants)

    state, mask = models.SoftmaxState.new(rows, case.unit), models.MaskTile.new(None, case.config(models))
    for step, tile in enumerate(given):
        mask = None if hidden is None else mask.update((0, step * cols), models.Tile.new(hidden[step]))
        expected, state, alpha = models.Tile.new(tile).softmax(mask, state, case.factor, case.torch_dtype)
        by_row = (row.values for row in (state.maximum, state.total, alpha, state.log_sum_exp()))
        balls = dict(zip(_RESULTS, (expected.values, *by_row), strict=True))
        probes.hold(trial, dict(zip(_RESULTS, (weights[step], *rowwise[step]), strict=True)), balls)
    trial.exact("weights, which have the type asked for", weights, weights.to(case.torch_dtype))

    name = "log_sum_exp of the whole row"
    scaled = Ball.exact(row_scores) * (1.0 if case.factor is None else case.factor)
    whole = softmax_weights(scaled * case.unit, keep=keep).lse[:, 0]
    trial.bounded({name: rowwise[-1, 3].cpu()}, lambda _: {name: whole}, dtypes={name: torch.float32}, check="law")


def strata(settings: RunSettings) -> Iterator[Stratum]:
    tiles = st.sampled_from([(8, 16), (16, 16), (32, 8)])
    cases = probes.cases_of(StepCase, settings, tile=tiles, steps=between(3, 5), mask=st.booleans())
    factors, units = st.sampled_from((None, 0.5, 0.3, 1.7)), st.sampled_from((1.0, 0.125, 0.7, 3.0))
    patterns = st.sampled_from(("", *PATTERNS))
    yield Stratum("any", cases(steps=between(1, 4), factor=factors, unit=units, hidden=patterns), 6)
    for regime in REGIMES:
        yield Stratum(regime, cases(regime=regime))
    for pattern in PATTERNS:
        yield Stratum(f"mask hides {pattern}", cases(hidden=pattern, mask=True, factor=factors))
        yield Stratum(f"−inf in {pattern}", cases(hidden=pattern, mask=False, unit=units))
    for regime in ("all negative", "below any sentinel", "lowest"):
        yield Stratum(f"{regime}, after hidden tiles", cases(regime=regime, hidden="front"))
    for factor in (0.0, -1.0, 0.3):
        yield Stratum(f"factor {factor}", cases(factor=factor, hidden="some", mask=True))
    yield Stratum("unit", cases(unit=st.sampled_from((0.7, 0.125, 3.0)), regime="rising"))
    for dtype in settings.supports.dtypes:
        yield Stratum(f"scores and weights of {dtype}", cases(dtype=dtype, score_type=dtype, factor=0.3, regime="wide"))


SUITE = Suite("tile_softmax", StepCase, strata, check)
