"""Results against a model's balls: the first that is outside, the figures of the rest, and the mistakes that fit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from rudnn_conformance._cases.settings import PRECISIONS
from rudnn_conformance._judging import comparisons
from rudnn_conformance._judging.statistics import statistical_mismatch
from rudnn_conformance._judging.verdict import Mismatch, SuiteError, Suspects, Verdict
from rudnn_reference import Ball

Model = Callable[[str], Mapping[str, Ball]]  # from "strict" or "relaxed" to the ball of each result


def balls_of(model: Model, precision: str, names: Iterable[str] = ()) -> Mapping[str, Ball]:
    """Raises SuiteError unless the model gives sound balls, among them those in `names`."""
    try:
        balls = model(precision)
    except Exception as error:
        raise SuiteError(f"the model raised {type(error).__name__}: {error}") from error
    if not isinstance(balls, Mapping):
        raise SuiteError(f"the model returns a {type(balls).__name__}, expected a dict of Balls")
    for name, ball in balls.items():
        if not isinstance(ball, Ball):
            raise SuiteError(f"the model's {name} is a {type(ball).__name__}, expected a Ball")
        # A value that is not finite must be met exactly, whatever its radius.
        if not (sound := ball.rad >= 0).all() and (~sound & ball.mid.isfinite()).any():
            raise SuiteError(f"the model's {name} has a radius that is NaN or negative")
    if missing := [name for name in names if name not in balls]:
        raise SuiteError(f"the model lacks {', '.join(missing)}; it returns {', '.join(balls) or 'nothing'}")
    return balls


@dataclass(frozen=True)
class Held:
    """Results, and how they are held to a bound."""

    got: Mapping[str, torch.Tensor]
    check: str
    statistical: bool
    positions: Mapping[str, comparisons.Positions]

    def first_mismatch(self, balls: Mapping[str, Ball], figures: Verdict | None = None) -> Mismatch | None:
        """Each result that is reached adds to `figures`."""
        for name, result in self.got.items():
            ratios = comparisons.error_ratios(result, balls[name])
            if figures and result.numel():
                _measure(figures, name, result, balls[name], ratios)
            positions = self.positions.get(name)
            if mismatch := comparisons.worst_mismatch(self.check, name, result, balls[name], ratios, positions):
                return mismatch
        if self.statistical:
            found = (statistical_mismatch(name, result, balls[name]) for name, result in self.got.items())
            return next(filter(None, found), None)
        return None

    def diagnosed(self, mismatch: Mismatch, right: Mapping[str, Ball], mistakes: Mapping[str, Model]) -> Mismatch:
        """With the mistaken models that its result meets as hints. One case may meet several, or one by chance."""
        name, got = mismatch.output, self.got[mismatch.output]

        def fails(result: torch.Tensor, balls: Mapping[str, Ball]) -> bool:
            if (comparisons.error_ratios(result, balls[name]) > 1).any():
                return True
            return self.statistical and statistical_mismatch(name, result, balls[name]) is not None

        tried, fitting, harmful = [], [], []
        for sentence, model in mistakes.items():
            if name not in (balls := model(PRECISIONS[-1])):
                continue
            tried.append(sentence)
            if not fails(got, balls):
                fitting.append(sentence)
            mistaken = balls[name].mid.to(got.dtype)
            # A mistake that leaves every value finite cannot account for a NaN.
            if fails(mistaken, right) and not (mismatch.symptom == "not finite" and mistaken.isfinite().all()):
                harmful.append(sentence)
        others = {other: result for other, result in self.got.items() if other != name}
        wrong = tuple(other for other, got in others.items() if (comparisons.error_ratios(got, right[other]) > 1).any())
        within = tuple(other for other in others if other not in wrong)
        suspects = Suspects(tuple(tried), tuple(harmful), got.numel(), within, wrong)
        return replace(mismatch, hints=tuple(fitting), suspects=suspects)


def _measure(verdict: Verdict, name: str, result: torch.Tensor, ball: Ball, ratios: torch.Tensor) -> None:
    if not verdict.elements:
        verdict.rms_error = comparisons.relative_rms_error(result, ball)
    verdict.worst_ratio = max(verdict.worst_ratio or 0.0, float(ratios.max()))
    verdict.elements += result.numel()
    verdict.wide += (wide := comparisons.count_wide(ball))
    verdict.wide_by_result += ((name, result.numel(), wide),)
