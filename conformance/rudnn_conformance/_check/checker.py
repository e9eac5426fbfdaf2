"""Run batches of cases, and shrink each new kind of failure."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import reduce

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.batches import Batch
from rudnn_conformance._check.findings import Finding, Outline
from rudnn_conformance._check.requests import CaseRequest, SuiteRun
from rudnn_conformance._check.search import Draw, shrink
from rudnn_conformance._check.tally import Tally
from rudnn_conformance._judging.configurations import Coverage, least_number
from rudnn_conformance._judging.verdict import OUT_OF_TIME, Verdict
from rudnn_conformance.history import Accuracy, Peer

_SHRINK_SECONDS = 20.0  # for one failure at most
_ALL_SHRINKS_SECONDS = 60.0  # after which each further failure gets only _BRIEF_SHRINK_SECONDS
_BRIEF_SHRINK_SECONDS = 2.0
_MOST_HANGS = 8  # each costs a timeout, so after these a case that has all that they share is not run


class Checker:
    """Remembers what it has found, so that a fault which fails many cases is shrunk once."""

    def __init__(self, judge: Callable[[CaseRequest], Verdict], deadline: float = math.inf) -> None:
        """`deadline` is on the clock of `time.time`, which workers share."""
        self._judge, self._deadline = judge, deadline
        self._known: list[Finding] = []
        self._hung: defaultdict[SuiteRun, list[Outline]] = defaultdict(list)
        self._missed_strict: set[tuple[SuiteRun, str]] = set()
        self._shrinking_seconds = 0.0

    def run(self, suite_run: SuiteRun, batch: Batch) -> Tally:
        tally, started = Tally(), time.monotonic()
        for number, draw in enumerate(batch.draws, batch.first_number):
            case = dataclasses.replace(draw.case, autotune=number) if suite_run.settings.foreign else draw.case
            verdict = self._verdict(suite_run, case)
            tally.add(Tally.of(verdict, batch.stratum.name))
            tally.coverage.add(Coverage.of(draw.case, verdict))
            if found := _finding(suite_run, case, verdict):
                tally.add(Tally(findings=[self._trace(found, batch, draw)]))
            if batch.stratum.tracked and verdict.worst_ratio is not None:
                tally.accuracy = self._accuracy(suite_run, draw.case, verdict)
                tally.peers = {name: self._peer(suite_run, draw.case, name) for name in batch.suite.peers}
        tally.seconds = time.monotonic() - started
        return tally

    def _verdict(self, suite_run: SuiteRun, case: Case) -> Verdict:
        if time.time() > self._deadline:
            return Verdict("not_run", reason=OUT_OF_TIME)
        hung = self._hung[suite_run]
        if len(hung) >= _MOST_HANGS and reduce(Outline.__and__, hung) <= Outline.of(case):
            return Verdict("not_run", reason=f"like the {_MOST_HANGS} or more that hung")
        # Once a subject that needs only relaxed has missed strict, trying strict again tells nothing.
        settled = suite_run.settings.precision == "relaxed" and (suite_run, case.dtype) in self._missed_strict
        verdict = self._judge(CaseRequest(suite_run, case, classify=not settled))
        if "strict" not in verdict.classes:
            self._missed_strict.add((suite_run, case.dtype))
        if verdict.mismatch and verdict.mismatch.check == "hang":
            hung.append(Outline.of(case))
        return verdict

    def _accuracy(self, suite_run: SuiteRun, case: Case, verdict: Verdict) -> Accuracy | None:
        """Always against the class required, as the peers' is, or its line would jump with the class met."""
        if suite_run.settings.precision == "relaxed":
            verdict = self._judge(CaseRequest(suite_run, case, classify=False, explain=False))
        return None if verdict.worst_ratio is None else Accuracy(verdict.worst_ratio, verdict.rms_error)

    def _peer(self, suite_run: SuiteRun, case: Case, name: str) -> Peer:
        verdict = self._judge(CaseRequest(suite_run, case, classify=False, explain=False, peer=name))
        if verdict.worst_ratio is None:
            return Peer(refusal=verdict.mismatch.message if verdict.mismatch else verdict.reason)
        return Peer(accuracy=Accuracy(verdict.worst_ratio, verdict.rms_error))

    def _trace(self, found: Finding, batch: Batch, draw: Draw) -> Finding:
        """The known finding that explains this one, or else this one, shrunk."""
        finding = next((known for known in self._known if known.explains(found)), None)
        if finding is None:
            # A search among statistical cases would find the unlucky draw, and not the fault.
            finding = found if found.mismatch.check == "statistics" else self._shrunk(found, batch, draw)
            self._known.append(finding)
        return finding

    def _shrunk(self, found: Finding, batch: Batch, draw: Draw) -> Finding:
        alike = {draw.case: found}

        def fails_alike(drawn: Case) -> bool:
            case = dataclasses.replace(drawn, autotune=found.case.autotune)
            verdict = self._judge(CaseRequest(found.suite_run, case, classify=False, explain=False))
            if (again := _finding(found.suite_run, case, verdict)) and again.mismatch.kind == found.mismatch.kind:
                alike[drawn] = again
            return drawn in alike

        allowed = _SHRINK_SECONDS if self._shrinking_seconds < _ALL_SHRINKS_SECONDS else _BRIEF_SHRINK_SECONDS
        started = time.time()
        shrunk = alike[shrink(batch.stratum, draw, fails_alike, min(allowed, self._deadline - started))]
        self._shrinking_seconds += time.time() - started
        # The hints are those of the case as drawn: a tiny case fits too many mistakes by chance.
        return dataclasses.replace(shrunk, mismatch=dataclasses.replace(shrunk.mismatch, hints=found.mismatch.hints))


def _finding(suite_run: SuiteRun, case: Case, verdict: Verdict) -> Finding | None:
    plainest = dataclasses.replace(case, autotune=least_number(case.autotune, verdict.attempts))
    return Finding(suite_run, plainest, verdict.mismatch) if verdict.mismatch else None
