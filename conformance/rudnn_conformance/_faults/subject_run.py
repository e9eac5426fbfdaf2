"""One subject at one seed: the suite's cases, until each judge has raised its own first alarm."""

import dataclasses
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch

from rudnn_conformance import _operations
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._devices.choosing import evidence_of
from rudnn_conformance._faults import catalogue
from rudnn_conformance._faults.catalogue import StudySubject
from rudnn_conformance._faults.observation import Distances, ResultKey, observed
from rudnn_conformance._judging.faults import Function
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance.history import Detection, Failure, Series


@dataclass(frozen=True)
class SubjectRun:
    name: str  # of the subject, which itself cannot be sent to a worker
    seed: int
    profile: str = "quick"
    device: str = "cpu"

    @property
    def subject(self) -> StudySubject:
        return catalogue.by_name()[self.name]

    @property
    def settings(self) -> RunSettings:
        foreign, precision = self.subject.foreign, self.subject.precision
        device = self.device if foreign else "cpu"  # only the interpreter runs a mutation
        settings = RunSettings(
            profile=self.profile, seed=self.seed, device=device, precision=precision, foreign=foreign
        )
        return dataclasses.replace(settings, supports=self.subject.supports)

    @property
    def blank(self) -> Series:
        """The series of this run before it is made."""
        subject = self.subject
        return Series(
            suite=subject.suite,
            evidence=evidence_of(self.settings.device),
            outcome="not_run",
            subject=self.name,
            case=f"seed {self.seed}",
            detection=Detection(subject.faulty, subject.kind),
            notes={"precision": subject.precision},
        )


def measure(run: SubjectRun) -> Series:
    torch.set_num_threads(1)  # the cases are small, and each core has a worker
    subject, settings, started = run.subject, run.settings, time.process_time()
    suite, eager = _operations.named(subject.suite), subject.eager
    allclose, twice_eager = False, False if eager else None  # whether each tolerance has raised an alarm so far
    subject.forget()
    checked, worst, alarm, strata, unsound = 0, 0.0, None, {}, ""
    for stratum, case in _cases(suite.name, settings):
        with subject.active() as function:
            verdict, distances = observed(suite, case, settings, function)
        allclose = allclose or _rejects(Distances.not_close, distances, run, case)
        if twice_eager is False:
            yardstick = _remembered(
                suite.name, case, settings.device, settings.foreign, subject.supports, eager, "relaxed"
            )[1]
            twice_eager = _rejects(partial(Distances.past_twice, eager=yardstick), distances, run, case)
        if not alarm and verdict.outcome in ("passed", "failed"):
            checked, worst = checked + 1, max(worst, verdict.worst_ratio or 0.0)
            if verdict.mismatch and subject.faulty and _without_fault(run, case)[0].mismatch:
                unsound = f"the subject fails without the fault too: {verdict.mismatch.message}"
            elif verdict.mismatch:
                alarm, strata = Failure(verdict.mismatch.check, verdict.mismatch.message, str(case)), {stratum: 1}
        if alarm and allclose and twice_eager is not False:
            break

    if not alarm and (unsound or not checked):
        return dataclasses.replace(run.blank, reason=unsound or "no case could be run")
    as_due = bool(alarm) == subject.faulty
    caught_by = alarm.check if alarm else ""
    return dataclasses.replace(
        run.blank,
        outcome="passed" if as_due else "failed",
        cases=checked,
        worst_share=None if subject.faulty else worst,
        detection=Detection(subject.faulty, subject.kind, caught_by, allclose, twice_eager),
        failures=() if as_due else (alarm or Failure("survived", f"the fault passed all {checked} cases"),),
        strata=strata,
        figures={"CPU seconds": round(time.process_time() - started, 2)},
        notes=run.blank.notes | ({"alarm": alarm.message, "case": alarm.case} if alarm else {}),
    )


def _rejects(tolerance: Callable[[Distances], set[ResultKey]], found: Distances, run: SubjectRun, case: Case) -> bool:
    """Rejecting a result that it rejects without the fault too is not catching the fault."""
    results = tolerance(found)
    if results and run.subject.faulty and not found.broken:
        results -= tolerance(_without_fault(run, case)[1])
    return found.broken or bool(results)


@lru_cache(maxsize=32)
def _cases(suite: str, settings: RunSettings) -> list[tuple[str, Case]]:
    """The cases of `rudnn check` with their strata. Shuffled, so that a count does not depend on the strata's order."""
    batches = draw_batches(_operations.named(suite), settings)
    cases = [(batch.stratum.name, draw.case) for batch in batches for draw in batch.draws]
    random.Random(settings.seed).shuffle(cases)
    return cases


@cache
def _remembered(
    suite: str, case: Case, device: str, foreign: bool, supports: Supports, function: Function | None, precision: str
) -> tuple[Verdict, Distances]:
    """What comes of a function without faults on one case, which many subjects ask for."""
    settings = RunSettings(device=device, precision=precision, foreign=foreign, supports=supports)
    return observed(_operations.named(suite), case, settings, function)


def _without_fault(run: SubjectRun, case: Case) -> tuple[Verdict, Distances]:
    subject = run.subject
    return _remembered(
        subject.suite, case, run.settings.device, subject.foreign, subject.supports, subject.sound, subject.precision
    )
