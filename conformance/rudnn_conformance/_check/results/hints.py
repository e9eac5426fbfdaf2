"""Which known mistakes a run bears out. One small case fits many by chance, and they may contradict each other."""

from collections.abc import Iterable

from rudnn_conformance._check.results.sightings import Sighting
from rudnn_conformance._check.sizes import cost_of
from rudnn_conformance._judging.verdict import Mismatch

_TELLING_ELEMENTS = 1024  # a result of this size needs no larger one to confirm a fit

_Failed = tuple[int, Mismatch]  # with the volume of its case


def confirmed_mistakes(sightings: Iterable[Sighting]) -> list[str]:
    """The sentences of one subject's mistakes, the best supported first.

    Each takes the failures that it accounts for, so a rival must stand on other cases.
    """
    left = sorted(
        ((cost_of(one.case), one.mismatch) for one in sightings if one.mismatch), key=lambda failed: failed[0]
    )
    confirmed: list[str] = []
    while True:
        fitting = dict.fromkeys(hint for _, one in left for hint in one.hints if hint in one.suspects.tried)
        support = {sentence: _support(sentence, left) for sentence in fitting}
        best = max(support, key=support.__getitem__, default=None)
        if best is None or not support[best]:
            return confirmed
        confirmed.append(best)
        left = [(volume, one) for volume, one in left if best not in (one.hints or one.suspects.harmful)]


def _support(sentence: str, failures: list[_Failed]) -> int:
    """How many it fits. That is 0 unless it fits most failures that it applies to, and most of their larger half."""
    fits = [(volume, one) for volume, one in failures if sentence in one.hints]
    # A NaN has causes of its own, so it does not count against a mistake.
    votes = [
        sentence in one.hints
        for _, one in failures
        if sentence in one.hints or (sentence in one.suspects.tried and (one.out_of_bounds or not one.symptom))
    ]
    wins = all(2 * sum(some) > len(some) for some in (votes, votes[len(votes) // 2 :]))
    (smallest, _), (largest, mismatch) = fits[0], fits[-1]
    return len(fits) if wins and (largest > smallest or mismatch.suspects.elements >= _TELLING_ELEMENTS) else 0
