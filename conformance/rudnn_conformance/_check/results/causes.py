"""Distinct failures: which failing cases are one fault seen again, and which are news."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rudnn_conformance._cases.layout import CONTIGUOUS, Layout
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._check.results.hints import confirmed_mistakes
from rudnn_conformance._check.results.sightings import Sighting, details_of, facts_of, set_aside_in
from rudnn_conformance._check.sizes import is_no_larger
from rudnn_conformance._judging.verdict import Mismatch

_OF_VALUES = ("bound", "exact", "statistics")  # which of these a wrong value fails depends on the case
_FEWEST_WITNESSES = 4
_FAILING_SHARE = 0.75  # not all, since some inputs hide any fault, as equal values hide a wrong mask


class RunEvidence:
    """What the cases of a run say about its failures. It calls no subject."""

    def __init__(self, sightings: Iterable[Sighting] = ()) -> None:
        self._sightings: defaultdict[SuiteRun, list[Sighting]] = defaultdict(list)
        self._mistakes: dict[SuiteRun, list[str]] = {}
        for sighting in sightings:
            self.add(sighting)

    def add(self, sighting: Sighting) -> None:
        """A known failure is left out: it says nothing of the others."""
        if not sighting.entry:
            self._sightings[sighting.suite_run].append(sighting)
            if sighting.mismatch:
                self._mistakes.pop(sighting.suite_run, None)

    def mistake_of(self, finding: Finding) -> str | None:
        if not finding.mismatch.hints:
            return None
        if (suite_run := finding.suite_run) not in self._mistakes:
            self._mistakes[suite_run] = confirmed_mistakes(self._sightings[suite_run])
        return next((one for one in self._mistakes[suite_run] if one in finding.mismatch.hints), None)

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
        if known.mismatch.nan_origin and known.mismatch.nan_origin == other.mismatch.nan_origin:
            return True
        if known.mismatch.stray_access and known.mismatch.stray_access == other.mismatch.stray_access:
            return True
        if mistake in other.mismatch.suspects.tried:
            return False
        return self._shows_in_statistics(known, other) or self._shared_facts_suffice(known, other, all_known)

    def go_together(self, known: Finding, other: Finding) -> bool:
        """Whether they fail in different ways, but in the same cases."""
        if known.suite_run != other.suite_run or self.mistake_of(other) not in (None, *known.mismatch.hints):
            return False
        return self._wrong_together(known, other) or self._misread_one_layout(known, other)

    def _misread_one_layout(self, known: Finding, other: Finding) -> bool:
        """A wrong address may be outside the tensor, another program's, or just the wrong element."""
        needs_layout = any(isinstance(value, Layout) and value != CONTIGUOUS for value in vars(known.case).values())
        if not (needs_layout and _may_be_an_address(known.mismatch) and _may_be_an_address(other.mismatch)):
            return False
        facts = facts_of(known.case, known.features)
        alike = (one for one in self._sightings[known.suite_run] if facts <= one.facts)
        return facts <= facts_of(other.case, other.features) and _fail_as_a_rule(alike)

    def _wrong_together(self, known: Finding, other: Finding) -> bool:
        """Two results, as dq and dk are after a wrong dS."""
        ours, theirs = known.mismatch, other.mismatch
        pair = {ours.output, theirs.output}
        if len(pair) < 2 or (ours.check, ours.symptom) != (theirs.check, theirs.symptom):
            return False
        if not known.outline <= other.outline:
            return False
        # A result that is wrong in nearly every case goes together with any other, so a case that spares it counts.
        if ours.output in theirs.suspects.right and not facts_of(known.case):
            return False
        both_wrong = []
        for mismatch in (one.mismatch for one in self._sightings[known.suite_run] if one.mismatch):
            wrong = {mismatch.output, *mismatch.suspects.wrong}
            both_wrong += [pair <= wrong] if pair & wrong and pair <= {*wrong, *mismatch.suspects.right} else []
        return _mostly(both_wrong)

    def _shows_in_statistics(self, known: Finding, other: Finding) -> bool:
        """Whether `other` is within its bound only since that is wide: cases that go beyond `known` fail as a rule."""
        if other.mismatch.check != "statistics" or not _alike(known.mismatch, other.mismatch):
            return False
        facts = facts_of(known.case)
        beyond = [
            one for one in self._sightings[known.suite_run] if facts <= one.facts and is_no_larger(known.case, one.case)
        ]
        failed = [one.mismatch is not None for one in beyond]
        return known.outline <= other.outline and is_no_larger(known.case, other.case) and _mostly(failed)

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
        details = details_of(known.case) & details_of(other.case)
        return _fail_as_a_rule(witnesses) or _fail_as_a_rule(one for one in witnesses if details <= one.details)


class Causes:
    """`distinct` holds the simplest finding of each fault in a run."""

    def __init__(self, findings: Sequence[Finding], sightings: Sequence[Sighting]) -> None:
        evidence = RunEvidence(sightings)
        # Those with a mistake go first, since they can account for cases that have two faults at once.
        ranked = [
            ((not evidence.mistake_of(finding), is_unshrunk, _simplicity(finding)), finding)
            for is_unshrunk, some in enumerate((findings, set_aside_in(sightings)))
            for finding in some
        ]
        causes: list[list[Finding]] = []  # each has a finding for each way in which it shows
        number_of: dict[object, int] = {}
        for _, finding in sorted(ranked, key=lambda pair: pair[0]):
            numbered = [(number, one) for number, cause in enumerate(causes) for one in cause]
            known = [one for _, one in numbered]
            number = next((number for number, one in numbered if evidence.same_cause(one, finding, known)), None)
            if number is None:
                number = next((number for number, one in numbered if evidence.go_together(one, finding)), len(causes))
                if number == len(causes):
                    causes.append([])
                causes[number].append(evidence.vetted(finding))
            number_of[_key(finding)] = number
        shown = [_as_one(*cause) for cause in causes]
        self.distinct = sorted(shown, key=_simplicity)
        self._cause_of = {key: shown[number] for key, number in number_of.items()}

    def behind(self, findings: Sequence[Finding], sightings: Sequence[Sighting]) -> list[Finding]:
        """Those of `distinct` that account for a part of the run."""
        causes = [self._cause_of[_key(finding)] for finding in (*findings, *set_aside_in(sightings))]
        return [finding for finding in self.distinct if finding in causes]


def _as_one(first: Finding, *others: Finding) -> Finding:
    ways = dict.fromkeys(_in_words(one.mismatch) for one in (first, *others))
    return replace(first, other_ways=tuple(ways)[1:])


def _in_words(mismatch: Mismatch) -> str:
    check, output, symptom = _what_is_wrong(mismatch)
    if check == "value":
        return f"{output} is {symptom or 'wrong'}"
    return "an access is out of bounds" if mismatch.out_of_bounds else f"the {check} check fails"


def _may_be_an_address(mismatch: Mismatch) -> bool:
    return mismatch.out_of_bounds or mismatch.check in (*_OF_VALUES, "race", "memory", "address")


def _fail_as_a_rule(witnesses: Iterable[Sighting]) -> bool:
    """Most of them, and most of the plainest."""
    failed = [one.mismatch is not None for one in sorted(witnesses, key=lambda one: len(one.case.traits()))]
    return _mostly(failed) and _mostly(failed[:_FEWEST_WITNESSES])


def _mostly(votes: Sequence[bool]) -> bool:
    return len(votes) >= _FEWEST_WITNESSES and sum(votes) >= _FAILING_SHARE * len(votes)


def _key(finding: Finding) -> object:
    return finding.suite_run, finding.case, finding.mismatch.kind, finding.mismatch.hints


def _alike(first: Mismatch, second: Mismatch) -> bool:
    return not first.located and _what_is_wrong(first) == _what_is_wrong(second)


def _what_is_wrong(mismatch: Mismatch) -> tuple[str, str, str]:
    check, output, symptom = mismatch.root_kind
    return ("value" if check in _OF_VALUES else check), output, ("" if check == "statistics" else symptom)


def _simplicity(finding: Finding) -> tuple[object, ...]:
    outline, spelt = finding.outline, str(finding.case)
    return len(outline.traits), outline.sizes.total(), not finding.mismatch.hints, len(spelt), spelt
