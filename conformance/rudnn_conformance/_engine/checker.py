"""Run batches of cases, and shrink each new kind of failure."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import reduce

from rudnn_conformance._engine.batches import Batch
from rudnn_conformance._engine.candidate import Candidate, Request
from rudnn_conformance._engine.case import Case
from rudnn_conformance._engine.findings import Finding, Outline
from rudnn_conformance._engine.search import Draw, shrink
from rudnn_conformance._engine.tally import Tally
from rudnn_conformance._engine.verdict import Verdict
from rudnn_conformance.history import Accuracy, Peer

OUT_OF_TIME = "the time limit was reached"

_SHRINK_SECONDS = 20.0  # for one failure at most
_ALL_SHRINKS_SECONDS = 60.0  # after which each further failure gets only _BRIEF_SHRINK_SECONDS
_BRIEF_SHRINK_SECONDS = 2.0
_MOST_HANGS = 8  # each costs a timeout, so after these a case that has all that they share is not run


class Checker:
    """Remembers what it has found, so that a fault which fails many cases is shrunk once."""

    def __init__(self, judge: Callable[[Request], Verdict], deadline: float = math.inf) -> None:
        """`deadline` is on the clock of `time.time`, which workers share."""
        self._judge, self._deadline = judge, deadline
        self._known: list[Finding] = []
        self._hung: defaultdict[Candidate, list[Outline]] = defaultdict(list)
        self._missed_strict: set[tuple[Candidate, str]] = set()
        self._shrinking_seconds = 0.0

    def run(self, candidate: Candidate, batch: Batch) -> Tally:
        tally = Tally()
        for draw in batch.draws:
            verdict = self._verdict(candidate, draw.case)
            tally.add(Tally.of(verdict, batch.stratum.name))
            if verdict.mismatch:
                tally.add(Tally(findings=[self._trace(Finding(candidate, draw.case, verdict.mismatch), batch, draw)]))
            if batch.stratum.tracked and verdict.worst_ratio is not None:
                tally.accuracy = self._accuracy(candidate, draw.case, verdict)
                tally.peers = {name: self._peer(candidate, draw.case, name) for name in batch.suite.peers}
        return tally

    def _verdict(self, candidate: Candidate, case: Case) -> Verdict:
        if time.time() > self._deadline:
            return Verdict("not_run", reason=OUT_OF_TIME)
        hung = self._hung[candidate]
        if len(hung) >= _MOST_HANGS and reduce(Outline.__and__, hung) <= Outline.of(case):
            return Verdict("not_run", reason=f"like the {_MOST_HANGS} or more that hung")
        # Once a subject that needs only relaxed has missed strict, trying strict again tells nothing.
        settled = candidate.scope.precision == "relaxed" and (candidate, case.dtype) in self._missed_strict
        verdict = self._judge(Request(candidate, case, classify=not settled))
        if "strict" not in verdict.classes:
            self._missed_strict.add((candidate, case.dtype))
        if verdict.mismatch and verdict.mismatch.check == "hang":
            hung.append(Outline.of(case))
        return verdict

    def _accuracy(self, candidate: Candidate, case: Case, verdict: Verdict) -> Accuracy | None:
        """Always against the class required, as the peers' is, or its line would jump with the class met."""
        if candidate.scope.precision == "relaxed":
            verdict = self._judge(Request(candidate, case, classify=False, explain=False))
        return None if verdict.worst_ratio is None else Accuracy(verdict.worst_ratio, verdict.rms_error)

    def _peer(self, candidate: Candidate, case: Case, name: str) -> Peer:
        verdict = self._judge(Request(candidate, case, classify=False, explain=False, peer=name))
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
        mismatches = {found.case: found.mismatch}

        def fails_alike(case: Case) -> bool:
            mismatch = self._judge(Request(found.candidate, case, classify=False, explain=False)).mismatch
            if mismatch and mismatch.kind == found.mismatch.kind:
                mismatches[case] = mismatch
            return case in mismatches

        allowed = _SHRINK_SECONDS if self._shrinking_seconds < _ALL_SHRINKS_SECONDS else _BRIEF_SHRINK_SECONDS
        started = time.time()
        case = shrink(batch.stratum, draw, fails_alike, min(allowed, self._deadline - started))
        self._shrinking_seconds += time.time() - started
        # The hints are those of the case as drawn: a tiny case fits too many mistakes by chance.
        return Finding(found.candidate, case, dataclasses.replace(mismatches[case], hints=found.mismatch.hints))
