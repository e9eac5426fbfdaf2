"""One subject at one seed: the suite's cases, until each judge has raised its own first alarm."""

import dataclasses
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import torch

from rudnn_conformance import _operations
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._devices.choosing import evidence_of
from rudnn_conformance._faults import catalogue
from rudnn_conformance._faults.correct import EAGER
from rudnn_conformance._faults.observation import observed
from rudnn_conformance._faults.specimen import Function, Specimen
from rudnn_conformance._faults.tolerances import Distances, ResultKey
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance.history import Detection, Failure, Series


@dataclass(frozen=True)
class Job:
    name: str
    seed: int
    profile: str = "quick"
    device: str = "cpu"

    @property
    def specimen(self) -> Specimen:
        return catalogue.by_name()[self.name]

    @property
    def settings(self) -> RunSettings:
        foreign, precision = self.specimen.foreign, self.specimen.precision
        device = self.device if foreign else "cpu"  # only the interpreter runs a mutation
        return RunSettings(profile=self.profile, seed=self.seed, device=device, precision=precision, foreign=foreign)

    @property
    def blank(self) -> Series:
        """The series of this job before it has run."""
        specimen = self.specimen
        return Series(
            suite=specimen.suite,
            evidence=evidence_of(self.settings.device),
            outcome="not_run",
            subject=self.name,
            case=f"seed {self.seed}",
            detection=Detection(specimen.faulty, specimen.kind),
            notes={"precision": specimen.precision},
        )


class _Tolerances:
    """Whether each has raised an alarm so far. The second is None for a suite with no eager function."""

    def __init__(self, specimen: Specimen, settings: RunSettings, eager: Function | None) -> None:
        self.specimen, self.settings, self.eager = specimen, settings, eager
        self.allclose, self.twice_eager = False, False if eager else None

    @property
    def all_alarmed(self) -> bool:
        return self.allclose and self.twice_eager is not False

    def see(self, case: Case, distances: Distances) -> None:
        obvious = distances.broken
        self.allclose = self.allclose or obvious or self._alarms(Distances.not_close, case, distances)
        if self.twice_eager is False:
            eager = _remembered(self.specimen.suite, case, self.settings.device, self.settings.foreign, self.eager)[1]
            self.twice_eager = obvious or self._alarms(lambda each: each.past_twice(eager), case, distances)

    def _alarms(self, rejected: Callable[[Distances], set[ResultKey]], case: Case, distances: Distances) -> bool:
        """Rejecting a result that it rejects without the fault too is not catching the fault."""
        results = rejected(distances)
        if results and self.specimen.faulty:
            results -= rejected(_without_fault(self.specimen, case, self.settings)[1])
        return bool(results)


def run(job: Job) -> Series:
    torch.set_num_threads(1)  # the cases are small, and each core has a worker
    specimen, settings, started = job.specimen, job.settings, time.process_time()
    suite = _operations.named(specimen.suite)
    tolerances = _Tolerances(specimen, settings, EAGER.get(suite.name.removeprefix("scaled_dot_product_")))
    specimen.forget()
    checked, worst, alarm, strata, unsound = 0, 0.0, None, {}, ""
    for stratum, case in _cases(suite.name, settings):
        with specimen.active() as subject:
            verdict, distances = observed(suite, case, settings, subject)
        tolerances.see(case, distances)
        if not alarm and verdict.outcome in ("passed", "failed"):
            checked, worst = checked + 1, max(worst, verdict.worst_ratio or 0.0)
            if verdict.mismatch and specimen.faulty and _without_fault(specimen, case, settings)[0].mismatch:
                unsound = f"the subject fails without the fault too: {verdict.mismatch.message}"
            elif verdict.mismatch:
                alarm, strata = Failure(verdict.mismatch.check, verdict.mismatch.message, str(case)), {stratum: 1}
        if alarm and tolerances.all_alarmed:
            break

    if not alarm and (unsound or not checked):
        return dataclasses.replace(job.blank, reason=unsound or "no case could be run")
    as_due = bool(alarm) == specimen.faulty
    caught_by = alarm.check if alarm else ""
    return dataclasses.replace(
        job.blank,
        outcome="passed" if as_due else "failed",
        cases=checked,
        worst_share=None if specimen.faulty else worst,
        detection=Detection(specimen.faulty, specimen.kind, caught_by, tolerances.allclose, tolerances.twice_eager),
        failures=() if as_due else (alarm or Failure("survived", f"the fault passed all {checked} cases"),),
        strata=strata,
        figures={"CPU seconds": round(time.process_time() - started, 2)},
        notes=job.blank.notes | ({"alarm": alarm.message, "case": alarm.case} if alarm else {}),
    )


@lru_cache(maxsize=32)
def _cases(suite: str, settings: RunSettings) -> list[tuple[str, Case]]:
    """The cases of `rudnn check` with their strata. Shuffled, so that a count does not depend on the strata's order."""
    batches = draw_batches(_operations.named(suite), settings)
    cases = [(batch.stratum.name, draw.case) for batch in batches for draw in batch.draws]
    random.Random(settings.seed).shuffle(cases)
    return cases


@cache
def _remembered(
    suite: str, case: Case, device: str, foreign: bool, subject: Function | None, precision: str = "relaxed"
) -> tuple[Verdict, Distances]:
    """What comes of a function without faults on one case, which many subjects ask for."""
    settings = RunSettings(device=device, precision=precision, foreign=foreign)
    return observed(_operations.named(suite), case, settings, subject)


def _without_fault(specimen: Specimen, case: Case, settings: RunSettings) -> tuple[Verdict, Distances]:
    return _remembered(specimen.suite, case, settings.device, settings.foreign, specimen.sound, settings.precision)
