"""No pass where the bounds prove nothing.

The suites choose inputs on which bounds are tight, but a file may hold anything. So a result within its bound counts
only if that bound also rejects decoys: plainly wrong results, such as zeros.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from rudnn_conformance._judging.comparisons import error_ratios
from rudnn_conformance._judging.trial import TrialOverError
from rudnn_conformance._judging.verdict import TOO_WIDE
from rudnn_conformance.suite import Trial
from rudnn_reference import Ball, Precision

Balls = Mapping[str, Ball]
Decoys = Mapping[str, Tensor]  # for the output, each under words that name it

_MODEL_NOISE = 2.0**-26  # a row below this share of its bound is zero, but for the model's own rounding


class _Demand(NamedTuple):
    """A bound must reject a decoy in a `share` of the rows where it is wrong, and in at least one."""

    share: float
    wrong_from: float  # the decoy's largest error in a row, relative to that row's largest value


_OF_RELAXED = _Demand(1 / 2, 2**-7)  # wrong by a unit of bfloat16
_OF_STRICT_OUTPUT = _Demand(1 / 2, 2**-5)  # wrong by more than the roundings that strict allows
_OF_STRICT_GRADIENT = _Demand(0, 2**-5)  # in a peaked head, most rows' gradients are smaller than any rounding


class WatchedModel:
    """A model that remembers its last call, whose bounds are the ones that a passing result has met."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model

    def __call__(self, *arguments: Any, precision: Precision, **options: Any) -> Any:
        self._again, self._precision = partial(self._model, *arguments, **options), precision
        self.balls: Balls = self._again(precision=precision)
        return self.balls

    @torch.no_grad()
    def doubt(self, got: Mapping[str, Tensor], decoys: Decoys, row_axis: int | None = None) -> str:
        """Why it proves nothing that `got` has met the bounds, or else "".

        Each head of attention is judged on its own. With `row_axis`, along which a row lies, a result is judged whole.
        """
        met_relaxed = self._precision.name == "relaxed"
        strict: Balls = {} if met_relaxed else self.balls
        for name, result in got.items():
            tried = {"zeros": result.new_zeros(()), **(decoys if name == "out" else {})}
            otherwise = "" if name == "out" else ", or check the output alone with --no-gradients"
            if met_relaxed:
                if not (decoy := _passing_decoy(self.balls[name], tried, row_axis, _OF_RELAXED)):
                    continue
                strict = strict or self._again(precision=replace(self._precision, name="strict"))
                if (error_ratios(result, strict[name]) > 1).any():
                    cause = f"{name} misses the strict bound, and {decoy} would meet the relaxed one in most rows"
                    return f"{cause}. See the error with --precision strict{otherwise}"
            demand = _OF_STRICT_OUTPUT if name == "out" else _OF_STRICT_GRADIENT
            if decoy := _passing_decoy(strict[name], tried, row_axis, demand):
                return f"{decoy} would meet even the strict bound of {name}. Try other tensors{otherwise}"
        return ""

    @property
    def all_zero(self) -> bool:
        return not any(ball.mid.any() for ball in self.balls.values())


def withhold_empty_pass(trial: Trial, model: WatchedModel, doubt: str) -> None:
    """Call this last, since a failure stands however wide the other bounds are."""
    if doubt:
        _end(trial, f"{TOO_WIDE}: {doubt}")
    if model.all_zero:  # such as padding, which need not keep the rest of the file from passing
        _end(trial, "every exact result is zero, which proves nothing")


def _end(trial: Trial, reason: str) -> NoReturn:
    trial.verdict.outcome, trial.verdict.reason = "not_run", reason
    raise TrialOverError


def _passing_decoy(ball: Ball, decoys: Decoys, row_axis: int | None, demand: _Demand) -> str:
    def as_rows(tensor: Tensor) -> Tensor:
        tensor = tensor.to(ball.mid).expand_as(ball.mid)
        return tensor if row_axis is None else torch.atleast_2d(tensor).movedim(row_axis, -1).flatten(0, -2)

    mid, rad = as_rows(ball.mid), as_rows(ball.rad)
    size = mid.abs().amax(-1)
    cancels = size <= _MODEL_NOISE * rad.amax(-1).clamp(max=1)
    for words, decoy in decoys.items():
        error = (as_rows(decoy) - mid).abs()
        wrong = ~(error.amax(-1) <= demand.wrong_from * size) & ~cancels
        rejected = (wrong & (error > rad).any(-1)).sum(-1)
        if (wrong.any(-1) & (rejected < (wrong.sum(-1) * demand.share).clamp(min=1))).any():
            return words
    return ""
