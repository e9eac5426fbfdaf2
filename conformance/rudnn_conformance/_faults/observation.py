"""One subject on one case, as the suite and the two tolerances see it."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._faults.tolerances import Distances
from rudnn_conformance._judging.bounds import Model
from rudnn_conformance._judging.faults import Function
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial, TrialOverError
from rudnn_conformance._judging.verdict import Mismatch, Verdict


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
