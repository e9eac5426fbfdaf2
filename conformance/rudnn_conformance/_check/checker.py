"""Run batches of cases, and shrink each new kind of failure."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.batches import Batch
from rudnn_conformance._check.environment import EnvironmentErrors
from rudnn_conformance._check.known.entries import Known
from rudnn_conformance._check.requests import CaseRequest, SuiteRun
from rudnn_conformance._check.results.causes import RunEvidence
from rudnn_conformance._check.results.findings import Finding, Outline
from rudnn_conformance._check.results.sightings import Sighting
from rudnn_conformance._check.results.tally import Tally
from rudnn_conformance._check.search import Draw, Shrinker, search
from rudnn_conformance._check.zero_fills import ZeroFills
from rudnn_conformance._judging.configurations import Coverage
from rudnn_conformance._judging.nan_origin import can_be_traced
from rudnn_conformance._judging.verdict import OUT_OF_TIME, Mismatch, Verdict
from rudnn_conformance.history import Accuracy, Peer

_SHRINK_SECONDS = 20.0  # for one failure at most
_ALL_SHRINKS_SECONDS = 60.0  # after which each further failure gets only _BRIEF_SHRINK_SECONDS
_BRIEF_SHRINK_SECONDS = 2.0
_MOST_STEPS_BACK = 6  # along a shrink that went from one fault to another
_MOST_HANGS = 8  # each costs a timeout, so after these a case that has all that they share is not run


class Checker:
    """Remembers what it has found, so that a fault which fails many cases is shrunk once."""

    def __init__(
        self,
        judge: Callable[[CaseRequest], Verdict],
        deadline: float = math.inf,
        listed: Known | None = None,
        fail_fast: bool = False,
    ) -> None:
        self._judge, self._deadline = judge, deadline
        self._listed, self._fail_fast = listed or Known(), fail_fast
        self._known: list[Finding] = []
        self._evidence = RunEvidence()
        self._hung: defaultdict[SuiteRun, list[Outline]] = defaultdict(list)
        self._missed_strict: set[tuple[SuiteRun, str]] = set()
        self._environment: defaultdict[SuiteRun, EnvironmentErrors] = defaultdict(EnvironmentErrors)
        self._zero_fills = ZeroFills(judge)
        self._shrinking_seconds = 0.0

    def run(self, suite_run: SuiteRun, batch: Batch, tally: Tally | None = None) -> Tally:
        """A `tally` that is passed in keeps what was found, even if the suite's own code then raises."""
        tally, started = tally or Tally(), time.monotonic()
        for draw in self._draws(suite_run, batch, tally):
            verdict, unexplained = self._try(suite_run, batch, draw.case, tally)
            tally.coverage.add(Coverage.of(draw.case, verdict))
            if unexplained:
                with self._shrinking(unexplained, draw.case, tally) as shrinker:
                    # A search among statistical cases would find the unlucky draw, and not the fault.
                    if unexplained.mismatch.check != "statistics":
                        shrinker.start_from(batch.stratum, draw)
            if batch.stratum.tracked and verdict.worst_ratio is not None:
                tally.accuracy = self._accuracy(suite_run, draw.case, verdict)
                tally.peers = {name: self._peer(suite_run, draw.case, name) for name in batch.suite.peers}
        if batch.searches:
            self._search(suite_run, batch, tally)
        tally.seconds = time.monotonic() - started
        return tally

    def _draws(self, suite_run: SuiteRun, batch: Batch, tally: Tally) -> Iterator[Draw]:
        """The batch's own, and then spares while too few were taken. `tally` must keep up with them."""
        waiting, spares = list(batch.draws), batch.spares(suite_run.settings.seed)
        while not (self._fail_fast and tally.findings):
            if waiting:
                yield waiting.pop(0)
            elif tally.outcomes["unsupported"] > len(tally.spares) and (spare := next(spares, None)):
                tally.spares.append(spare)
                yield spare
            else:
                return

    def _search(self, suite_run: SuiteRun, batch: Batch, tally: Tally) -> None:
        def try_case(case: Case) -> float | Shrinker | None:
            verdict, unexplained = self._try(suite_run, batch, case, tally)
            if unexplained:
                return stack.enter_context(self._shrinking(unexplained, case, tally))
            if verdict.reason == OUT_OF_TIME:
                return None
            return (verdict.outcome == "passed" and verdict.worst_ratio) or 0.0  # a known fault draws no more cases

        with ExitStack() as stack:
            search(batch.stratum.cases, batch.stratum.count, suite_run.settings.seed, try_case)

    def _try(self, suite_run: SuiteRun, batch: Batch, drawn: Case, tally: Tally) -> tuple[Verdict, Finding | None]:
        """Add a case to `tally`. Returns its verdict, and its failure if no known finding explains that."""
        number = batch.first_number + tally.outcomes.total()
        case = dataclasses.replace(drawn, autotune=number) if suite_run.settings.foreign else drawn
        verdict = self._verdict(suite_run, case)
        self._environment[suite_run].note(verdict, batch.stratum.name)
        tally.warnings |= self._zero_fills.warnings(CaseRequest(suite_run, case), verdict, batch.stratum.name)
        tally.add(Tally.of(verdict, batch.stratum.name))
        is_checked = verdict.outcome in ("passed", "failed")
        return verdict, self._sort_in(Sighting.of(suite_run, case, verdict), tally) if is_checked else None

    def _sort_in(self, seen: Sighting, tally: Tally) -> Finding | None:
        """Returns its failure, if that is news."""
        found, news = seen.finding, None
        # Each case is matched as it was drawn, so that neither the order of cases nor shrinking plays a part.
        if entry := self._listed.accepting(seen.suite_run.suite, seen.case, seen.mismatch):
            seen = dataclasses.replace(seen, entry=entry)
        elif found and (known := next((one for one in self._known if one.explains(found)), None)):
            seen = seen.without_heat_map()
            tally.add(Tally(findings=[known]))
        elif found and self._seems_known(found):
            seen = dataclasses.replace(seen, is_set_aside=True)
        else:
            news = found
        self._evidence.add(seen)
        tally.sightings.append(seen)
        return news

    def _seems_known(self, found: Finding) -> bool:
        """Whether shrinking it would only repeat a finding. The report decides that again, on all the evidence."""
        plainer = [one for one in self._known if len(one.outline.traits) <= len(found.outline.traits)]
        return any(
            self._evidence.same_cause(one, found, self._known)
            or not set(one.mismatch.hints).isdisjoint(found.mismatch.hints)
            for one in plainer
            if one.suite_run == found.suite_run and found.mismatch.suspects.elements
        )

    def _verdict(self, suite_run: SuiteRun, case: Case) -> Verdict:
        if hopeless := self._environment[suite_run].verdict_on_the_rest():
            return hopeless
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

    @contextmanager
    def _shrinking(self, found: Finding, drawn: Case, tally: Tally) -> Iterator[Shrinker]:
        """Afterwards, the simplest failure that the shrinker has met is known, and in `tally`."""
        alike = {drawn: found}

        def fails_alike(simpler: Case) -> bool:
            case = dataclasses.replace(simpler, autotune=found.case.autotune)
            try:
                verdict = self._judge(CaseRequest(found.suite_run, case, classify=False, explain=False))
            except Exception:  # the suite cannot make so small a case, which must not cost us the failure
                return False
            if verdict.mismatch and self._listed.describes(found.suite_run.suite, case, verdict.mismatch):
                return False  # a new failure must not shrink into a known one
            again = Sighting.of(found.suite_run, case, verdict).finding
            if again and again.mismatch.kind == found.mismatch.kind:
                alike[simpler] = again
            return simpler in alike

        allowed = _SHRINK_SECONDS if self._shrinking_seconds < _ALL_SHRINKS_SECONDS else _BRIEF_SHRINK_SECONDS
        started = time.monotonic()
        yield (shrinker := Shrinker(drawn, fails_alike, min(started + allowed, self._deadline)))
        if found.mismatch.check != "statistics":
            shrinker.strip(min(time.monotonic() + _BRIEF_SHRINK_SECONDS, self._deadline))
        self._shrinking_seconds += time.monotonic() - started
        finding = self._with_hints(found, [*alike.values()][: [*alike].index(shrinker.simplest) + 1])
        self._known.append(finding := self._with_nan_origin(finding))
        tally.add(Tally(findings=[finding]))

    def _with_nan_origin(self, finding: Finding) -> Finding:
        if not can_be_traced(finding.mismatch, finding.suite_run.settings):
            return finding
        again = self._judge(CaseRequest(finding.suite_run, finding.case, classify=False, explain=False, traced=True))
        if not again.mismatch or again.mismatch.kind != finding.mismatch.kind:
            return finding
        return dataclasses.replace(finding, mismatch=_hinted(again.mismatch, finding.mismatch, finding.mismatch.hints))

    def _with_hints(self, found: Finding, steps: list[Finding]) -> Finding:
        """The last step of a shrink that still fits a mistake that `found` fits, if it fits any."""
        if not found.mismatch.suspects.tried:
            return dataclasses.replace(
                steps[-1], mismatch=_hinted(steps[-1].mismatch, found.mismatch, found.mismatch.hints)
            )
        hints, stride = found.mismatch.hints, math.ceil(len(steps) / _MOST_STEPS_BACK)
        for step in steps[:0:-stride]:
            verdict = self._judge(CaseRequest(found.suite_run, step.case, classify=False))
            if not verdict.mismatch or verdict.mismatch.kind != step.mismatch.kind:  # out of time, or it fails by luck
                return dataclasses.replace(step, mismatch=_hinted(step.mismatch, found.mismatch, hints))
            # A tiny case fits more mistakes by chance.
            shared = tuple(hint for hint in verdict.mismatch.hints if hint in hints)
            if shared or not hints:
                return dataclasses.replace(step, mismatch=_hinted(step.mismatch, verdict.mismatch, shared))
        return found


def _hinted(mismatch: Mismatch, diagnosed: Mismatch, hints: tuple[str, ...]) -> Mismatch:
    return dataclasses.replace(mismatch, hints=hints, suspects=diagnosed.suspects)
