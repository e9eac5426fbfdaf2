"""Entries for a run's failures. Their conditions are those that set the failing cases apart from the passing ones.

The cases are split as by a decision tree, for as long as a split is too good to be chance. A condition that is mere
chance would not hold for another seed, and one that is missing would let the entry accept another fault.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.known.conditions import Condition, Fields, When, fields_of, fits
from rudnn_conformance._check.known.entries import NEVER_ACCEPTED, KnownFailure, RunIdentity, Way
from rudnn_conformance._check.results.sightings import Sighting
from rudnn_conformance._check.sizes import cost_of
from rudnn_conformance._judging.verdict import Mismatch
from rudnn_conformance._plain import to_plain

_TELLING = 20.0  # the G statistic that chance gives about one split in 100,000
_PASSING_PER_FAILING = 3  # an entry that describes more passing cases is narrowed, even by chance conditions
_FEW = 8  # failures that are too few to find conditions from


def entries_for(scope: RunIdentity, sightings: Sequence[Sighting], shrunk: Sequence[Case]) -> dict[KnownFailure, str]:
    """Between them they accept each failure that is not accepted yet, but for hangs. Each has a comment."""
    passing = [fields_of(one.case) for one in sightings if not one.mismatch]
    left = {one.case: one.mismatch for one in sightings if one.mismatch and not one.entry}
    left = {case: mismatch for case, mismatch in left.items() if mismatch.check != NEVER_ACCEPTED}
    entries: dict[KnownFailure, str] = {}
    established: list[When] = []
    while left:
        (way, hint), _ = Counter(sign for mismatch in left.values() for sign in _signs(mismatch)).most_common(1)[0]
        alike = {case: fields_of(case) for case, mismatch in left.items() if (way, hint) in _signs(mismatch)}
        failing = list(alike.values())
        # A fault now and then shows in another way, such as NaN, and then it does so among the same cases.
        shared = [when for when in established if len(failing) < _FEW and any(fits(when, one) for one in failing)]
        for when in shared[:1] or [_narrowed(leaf, failing, passing, shrunk) for leaf in _split({}, failing, passing)]:
            cases = [case for case, fields in alike.items() if fits(when, fields)]
            own = min(cases, key=lambda case: (cost_of(case), len(str(case)), str(case)))
            counts = f"Of the cases described, {len(cases)} failed so and {len(_fitting(when, passing))} passed."
            entry = KnownFailure(scope, way, hint, when, to_plain(own))
            entries[entry] = f"{left[own].message.strip().splitlines()[0]}\n{counts}"
            established += [when] if len(cases) >= _FEW else []
            for case in cases:
                del left[case]
    return entries


def _signs(mismatch: Mismatch) -> list[tuple[Way, str]]:
    return [(Way.of(mismatch), hint) for hint in mismatch.hints or ("",)]


def _split(when: When, failing: list[Fields], passing: list[Fields]) -> list[When]:
    """Parts of `when` that do not overlap, and hold all of `failing`."""
    if not failing:
        return []
    best, parts = (False, 0.0), []
    for name, conditions, failed, passed in _cuts(failing, passing):
        strength = _strength(failed, passed, len(failing), len(passing))
        rank = failed in (0, len(failing)), strength  # first what all the failures have in common
        if strength > _TELLING and rank > best:
            best, parts = rank, [_with(when, name, condition) for condition in conditions]
    leaves = [leaf for part in parts for leaf in _split(part, _fitting(part, failing), _fitting(part, passing))]
    still_passing = sum(len(_fitting(leaf, passing)) for leaf in leaves)
    is_worth_it = leaves and _strength(len(failing), still_passing, len(failing), len(passing)) > _TELLING
    return leaves if is_worth_it else [when]


def _cuts(failing: list[Fields], passing: list[Fields]) -> Iterator[tuple[str, list[Condition], int, int]]:
    """A field, conditions that divide its values, and how many failing and passing cases meet the first of those."""
    for name in failing[0]:
        failed, passed = (Counter(fields.get(name) for fields in group) for group in (failing, passing))
        if None in failed:
            continue
        values = [value for value in failed + passed if value is not None]
        words = tuple(value for value in values if type(value) is not int)
        for word in words if len(values) > 1 else ():
            other = Condition((not word,)) if {*values} == {True, False} else Condition(besides=(word,))
            yield name, [Condition((word,)), other], failed[word], passed[word]
        below = 0, 0
        for size, following in pairwise(sorted(value for value in values if type(value) is int)):
            below = below[0] + failed[size], below[1] + passed[size]
            # The sizes between were not tried, and go with the side that fails less.
            edge = size if below[0] * len(passing) > below[1] * len(failing) else following - 1
            yield name, [Condition(most=edge), Condition(least=edge + 1), Condition(words)], *below


def _strength(failed: int, passed: int, all_failed: int, all_passed: int) -> float:
    def likelihood(*counts: int) -> float:
        return sum(count * math.log(count / sum(counts)) for count in counts if count)

    apart = likelihood(failed, passed) + likelihood(all_failed - failed, all_passed - passed)
    return 2 * (apart - likelihood(all_failed, all_passed))


def _narrowed(when: When, failing: list[Fields], passing: list[Fields], shrunk: Sequence[Case]) -> When:
    """With further conditions that all of its failing cases meet, while it describes many that pass."""
    failing = _fitting(when, failing)
    shared = [needs for needs in map(_needs, shrunk) if _fitting(needs, failing) == failing]
    for name, condition in min(shared, key=len).items() if shared else ():
        narrower = _with(when, name, condition)
        if _fitting(narrower, passing) != _fitting(when, passing):
            when = narrower
    while len(passing := _fitting(when, passing)) > _PASSING_PER_FAILING * len(failing):
        options = [_with(when, name, condition) for name, condition in _in_common(failing).items()]
        best = min(options, key=lambda option: len(_fitting(option, passing)))
        if len(_fitting(best, passing)) == len(passing):
            break
        when = best
    return when


def _needs(shrunk: Case) -> When:
    """What shrinking could not take away."""
    plainest = fields_of(type(shrunk)())
    return {
        name: Condition(least=value) if type(value) is int and name != "autotune" else Condition((value,))
        for name, value in fields_of(shrunk).items()
        if value != plainest.get(name)
    }


def _in_common(failing: list[Fields]) -> When:
    common = {}
    for name in (name for name in failing[0] if all(name in fields for fields in failing)):
        values = tuple(dict.fromkeys(fields[name] for fields in failing))
        sizes = [value for value in values if type(value) is int]
        common[name] = Condition(least=min(sizes), most=max(sizes)) if len(sizes) == len(values) else Condition(values)
    return common


def _with(when: When, name: str, condition: Condition) -> When:
    return {**when, name: when.get(name, Condition()) & condition}


def _fitting(when: When, cases: list[Fields]) -> list[Fields]:
    return [fields for fields in cases if fits(when, fields)]
