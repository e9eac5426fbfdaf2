"""One subject on one case, as the suite and the two tolerances see it."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._faults.specimen import Function
from rudnn_conformance._faults.tolerances import Distances
from rudnn_conformance._judging.bounds import Model
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial, TrialOverError
from rudnn_conformance._judging.verdict import Mismatch, Verdict


def observed(suite: Suite, case: Case, settings: RunSettings, subject: Function | None) -> tuple[Verdict, Distances]:
    """The verdict rests on the suite's first alarm. The distances cover the results that come after it too."""
    distances = Distances()
    alarms: list[Mismatch] = []

    def check(case: Case, trial: Trial) -> None:
        if settings.foreign:
            _share_models(trial, _models_of(suite.name, case, settings.device), alarms)
        for name in ("require", "exact", "bounded"):
            setattr(trial, name, _going_on(getattr(trial, name), trial, alarms))
        try:
            suite.check(case, trial)
        except Exception:
            if not alarms:  # after one, the suite may trip over what it has just rejected
                raise

    whole = dataclasses.replace(suite, check=check)
    verdict = judge(whole, case, settings, subject, classify=False, explain=False, observer=distances.note)
    distances.broken = _is_seen_by_any_test(verdict.mismatch)
    return dataclasses.replace(verdict, outcome="failed", mismatch=alarms[0]) if alarms else verdict, distances


def _is_seen_by_any_test(mismatch: Mismatch | None) -> bool:
    return mismatch is not None and mismatch.check in ("exception", "signature")


def _going_on(compare: Callable[..., None], trial: Trial, alarms: list[Mismatch]) -> Callable[..., None]:
    def noting(*arguments: Any, **options: Any) -> None:
        try:
            compare(*arguments, **options)
        except TrialOverError:
            if trial.verdict.mismatch is None or _is_seen_by_any_test(trial.verdict.mismatch):
                raise
            alarms.append(trial.verdict.mismatch)

    return noting


def _share_models(trial: Trial, known: dict[Any, Any], alarms: list[Mismatch]) -> None:
    """Models take two fifths of the time. They see only the inputs, which no subject changes without an alarm."""
    numbers: defaultdict[Any, count[int]] = defaultdict(count)
    bounded = trial.bounded

    def sharing(got: Mapping[str, Any], model: Model, **options: Any) -> None:
        # Some subjects get an extra comparison of the output alone, which must not shift the others' numbers.
        kind = (*got, options.get("check"))
        number = (kind, next(numbers[kind]))

        def shared(precision: str) -> Any:
            if (number, precision) not in known:
                known[number, precision] = model(precision)
            return known[number, precision]

        bounded(got, model if alarms else shared, **options)

    trial.bounded = sharing  # type: ignore[method-assign]


@lru_cache(maxsize=768)  # more than any suite's quick profile has
def _models_of(suite: str, case: Case, device: str) -> dict[Any, Any]:
    return {}
