"""One subject on one case, as the suite sees it, and as the two tolerances do that kernel tests commonly use."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.bounds import Model
from rudnn_conformance._judging.faults import Function
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial, TrialOverError
from rudnn_conformance._judging.verdict import Mismatch, Verdict

ResultKey = tuple[str, int]  # a result's name, and how many of that name came before it in the case


class Distance(NamedTuple):
    close: bool  # by allclose, with atol and rtol at 1e-2
    worst: float  # the largest absolute error


class Distances(dict[ResultKey, Distance]):
    """How far each result of one case lies from the model's value."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self.broken = False  # an exception or a wrong shape, which any test sees

    def note(self, name: str, got: Tensor, expected: Tensor) -> None:
        got, expected = got.double(), expected.to(got.device, torch.float64)
        same = (got == expected) | (got.isnan() & expected.isnan())
        errors = (got - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        close = bool((same | (errors <= 1e-2 + 1e-2 * expected.abs()) & errors.isfinite()).all())
        self[name, self._seen[name]] = Distance(close, float(errors.max()) if errors.numel() else 0.0)
        self._seen[name] += 1

    def not_close(self) -> set[ResultKey]:
        return {key for key, distance in self.items() if not distance.close}

    def past_twice(self, eager: "Distances") -> set[ResultKey]:
        return {key for key, distance in self.items() if key in eager and distance.worst > 2 * eager[key].worst}


def observed(suite: Suite, case: Case, settings: RunSettings, function: Function | None) -> tuple[Verdict, Distances]:
    """The verdict rests on the suite's first alarm. The distances cover the results that come after it too."""
    distances = Distances()
    alarms: list[Mismatch] = []

    def check(case: Case, trial: Trial) -> None:
        try:
            suite.check(case, trial)
        except Exception:
            if not alarms:  # after one, the suite may trip over what it has just rejected
                raise

    whole = dataclasses.replace(suite, check=check)
    fields: dict[str, Any] = {"suite_name": suite.name, "alarms": alarms, "observer": distances.note}
    verdict = judge(whole, case, settings, function, trial_type=_ContinuingTrial, **fields)
    distances.broken = _is_seen_by_any_test(verdict.mismatch)
    return dataclasses.replace(verdict, outcome="failed", mismatch=alarms[0]) if alarms else verdict, distances


def _going_on(compare: Callable[..., None]) -> Callable[..., None]:
    def noting(trial: "_ContinuingTrial", *arguments: Any, **options: Any) -> None:
        try:
            compare(trial, *arguments, **options)
        except TrialOverError:
            if trial.verdict.mismatch is None or _is_seen_by_any_test(trial.verdict.mismatch):
                raise
            trial.alarms.append(trial.verdict.mismatch)

    return noting


@dataclasses.dataclass(kw_only=True)
class _ContinuingTrial(Trial):
    """A comparison that fails adds to `alarms`, and the trial goes on."""

    suite_name: str
    alarms: list[Mismatch]
    classify: bool = False
    explain: bool = False
    turns: Counter[Any] = dataclasses.field(default_factory=Counter)

    require = _going_on(Trial.require)
    exact = _going_on(Trial.exact)

    @_going_on
    def bounded(self, got: Mapping[str, Any], model: Model, **options: Any) -> None:
        """Models take two fifths of the time. They see only the inputs, which no subject changes without an alarm."""
        # Some subjects get an extra comparison of the output alone, which must not shift the others' turns.
        kind = (*got, options.get("check"))
        self.turns[kind] += 1

        def shared(precision: str) -> Any:
            known = _models_of(self.suite_name, self.case, self.settings.device)
            if (key := (kind, self.turns[kind], precision)) not in known:
                known[key] = model(precision)
            return known[key]

        super().bounded(got, shared if self.settings.foreign and not self.alarms else model, **options)


def _is_seen_by_any_test(mismatch: Mismatch | None) -> bool:
    return mismatch is not None and mismatch.check in ("exception", "signature")


@lru_cache(maxsize=768)  # more than any suite's quick profile has
def _models_of(suite: str, case: Case, device: str) -> dict[Any, Any]:
    return {}
