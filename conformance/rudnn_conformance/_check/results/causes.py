"""Distinct failures: which failing cases are one fault seen again, and which are news."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._check.results.hints import confirmed_mistakes
from rudnn_conformance._check.results.sightings import Sighting, facts_of
from rudnn_conformance._judging.verdict import Mismatch

_OF_VALUES = ("bound", "exact", "statistics")  # which of these a wrong value fails depends on the case
_FEWEST_WITNESSES = 4
_FAILING_SHARE = 0.75  # not all, since some inputs hide any fault, as equal values hide a wrong mask


class RunEvidence:
    """What the cases of a run say about its failures. It calls no subject."""

    def __init__(self, sightings: Iterable[Sighting]) -> None:
        self._sightings: defaultdict[SuiteRun, list[Sighting]] = defaultdict(list)
        for sighting in sightings:
            self._sightings[sighting.suite_run].append(sighting)
        self._mistakes = {suite_run: confirmed_mistakes(seen) for suite_run, seen in self._sightings.items()}

    def mistake_of(self, finding: Finding) -> str | None:
        return next((one for one in self._mistakes.get(finding.suite_run, ()) if one in finding.mismatch.hints), None)

    def vetted(self, finding: Finding) -> Finding:
        """With one known mistake at most among its hints, and that one confirmed."""
        mismatch, mistake = finding.mismatch, self.mistake_of(finding)
        hints = tuple(hint for hint in mismatch.hints if hint == mistake or hint not in mismatch.suspects.tried)
        return replace(finding, mismatch=replace(mismatch, hints=hints))

    def same_cause(self, known: Finding, other: Finding, all_known: Sequence[Finding]) -> bool:
        if known.suite_run != other.suite_run:
            return False
        mistake, others_mistake = self.mistake_of(known), self.mistake_of(other)
        if others_mistake:
            return mistake == others_mistake
        if mistake in other.mismatch.suspects.harmful or self.vetted(known).explains(self.vetted(other)):
            return True
        return mistake not in other.mismatch.suspects.tried and self._shared_facts_suffice(known, other, all_known)

    def _shared_facts_suffice(self, known: Finding, other: Finding, all_known: Sequence[Finding]) -> bool:
        """Whether cases fail alike that have only what these two share. Those that a finding covers prove nothing."""
        if not _alike(known.mismatch, other.mismatch):
            return False
        shared = facts_of(known.case, known.features) & facts_of(other.case, other.features)
        covered = [facts_of(one.case) for one in (other, known, *all_known) if _alike(one.mismatch, known.mismatch)]
        witnesses = [
            one
            for one in self._sightings[known.suite_run]
            if shared <= one.facts
            and (one.mismatch is None or _alike(one.mismatch, known.mismatch))
            and not any(facts <= one.facts for facts in covered)
        ]
        failed = [one.mismatch is not None for one in sorted(witnesses, key=lambda one: one.traits)]
        plainest = failed[:_FEWEST_WITNESSES]
        enough = len(failed) >= _FEWEST_WITNESSES
        return enough and all(sum(some) >= _FAILING_SHARE * len(some) for some in (failed, plainest))


class Causes:
    """`distinct` holds the simplest finding of each fault in a run."""

    def __init__(self, findings: Sequence[Finding], sightings: Sequence[Sighting]) -> None:
        evidence = RunEvidence(sightings)
        self.distinct: list[Finding] = []
        self._cause_of: dict[object, Finding] = {}
        # Those with a mistake go first, since they can account for cases that have two faults at once.
        ranked = [
            ((not evidence.mistake_of(finding), is_unshrunk, _simplicity(finding)), finding)
            for is_unshrunk, some in enumerate((findings, _set_aside(sightings)))
            for finding in some
        ]
        for _, finding in sorted(ranked, key=lambda pair: pair[0]):
            cause = next((one for one in self.distinct if evidence.same_cause(one, finding, self.distinct)), None)
            if cause is None:
                self.distinct.append(cause := evidence.vetted(finding))
            self._cause_of[_key(finding)] = cause
        self.distinct.sort(key=_simplicity)

    def behind(self, findings: Sequence[Finding], sightings: Sequence[Sighting]) -> list[Finding]:
        """Those of `distinct` that account for a part of the run."""
        causes = [self._cause_of[_key(finding)] for finding in (*findings, *_set_aside(sightings))]
        return [finding for finding in self.distinct if finding in causes]


def _set_aside(sightings: Sequence[Sighting]) -> list[Finding]:
    return [one.set_aside for one in sightings if one.set_aside]


def _key(finding: Finding) -> object:
    return finding.suite_run, finding.case, finding.mismatch.kind, finding.mismatch.hints


def _alike(first: Mismatch, second: Mismatch) -> bool:
    both_of_values = first.check in _OF_VALUES and second.check in _OF_VALUES
    return not first.located and (first.kind == second.kind or (both_of_values and first.kind[1:] == second.kind[1:]))


def _simplicity(finding: Finding) -> tuple[object, ...]:
    outline, spelt = finding.outline, str(finding.case)
    return len(outline.traits), outline.sizes.total(), not finding.mismatch.hints, len(spelt), spelt
