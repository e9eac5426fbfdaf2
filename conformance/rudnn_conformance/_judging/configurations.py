"""Which autotune configurations of someone else's kernels a run has checked, and which cases would check the rest."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rudnn.runtime import Attempt
from rudnn_conformance._cases.case import Case
from rudnn_conformance._judging.verdict import Verdict

_TELLING_ELEMENTS = 2**15  # an added case is the one nearest to this size: several tiles, yet quick
# These decide which tiles a kernel visits, so tile sizes that are right without them may be wrong with them.
_WALKING = ("causal", "window")

Walk = frozenset[str]  # those of them that a case has


class Configuration(NamedTuple):
    kernel: str
    settings: str


class Offer(NamedTuple):
    """A case in which a configuration can be selected, by `number`. The best sorts first."""

    rank: tuple[bool, float, str]
    number: int
    case: Case


@dataclass
class Coverage:
    listed: set[Configuration] = field(default_factory=set)
    checked: set[tuple[Configuration, Walk]] = field(default_factory=set)
    skipped: set[tuple[Configuration, str]] = field(default_factory=set)  # each with the variant it does not build in
    offers: dict[tuple[Configuration, str, Walk], Offer] = field(default_factory=dict)  # the best of each variant

    @classmethod
    def of(cls, case: Case, verdict: Verdict) -> "Coverage":
        """A case that held no element to a bound, such as an empty one, covers nothing."""
        coverage = cls()
        if not verdict.attempts or not (verdict.mismatch or (verdict.outcome == "passed" and verdict.elements)):
            return coverage
        rank = (bool(verdict.mismatch), abs(math.log2(max(1, verdict.elements) / _TELLING_ELEMENTS)), str(case))
        walk = frozenset(verdict.features).intersection(_WALKING)
        coverage.checked = {(configuration, walk) for configuration in launched(verdict.attempts)}
        for attempt in verdict.attempts:
            coverage.listed |= {Configuration(attempt.kernel, one) for one in (*attempt.listed, *attempt.offered)}
            if attempt.skipped:
                coverage.skipped.add((Configuration(attempt.kernel, attempt.configuration), attempt.variant))
            for number, settings in enumerate(attempt.offered):
                key = Configuration(attempt.kernel, settings), attempt.variant, walk
                coverage.offers[key] = Offer(rank, number, case)
        return coverage

    def add(self, other: "Coverage") -> None:
        self.listed |= other.listed
        self.checked |= other.checked
        self.skipped |= other.skipped
        for key, offer in other.offers.items():
            if key not in self.offers or offer.rank < self.offers[key].rank:
                self.offers[key] = offer

    def owed(self) -> dict[Configuration, Offer]:
        """Those not checked yet on some walk, each with the best case in which it is not known to be skipped."""
        owed: dict[Configuration, Offer] = {}
        ranked = sorted(self.offers.items(), key=lambda item: (item[1].rank, item[0][:2]))
        for (configuration, variant, walk), offer in ranked:
            if (configuration, walk) not in self.checked and (configuration, variant) not in self.skipped:
                owed.setdefault(configuration, offer)
        return owed

    def summaries(self) -> list[str]:
        """One for each kernel."""
        owed, skipped = set(self.owed()), {configuration for configuration, _ in self.skipped}
        checked, lines = {configuration for configuration, _ in self.checked} - owed, []
        for kernel in sorted({configuration.kernel for configuration in self.listed}):
            listed = {configuration for configuration in self.listed if configuration.kernel == kernel}
            left = listed - checked
            groups = {
                "not reached": left & owed,
                "skipped, as by Triton's autotuner": left & skipped - owed,
                "pruned in every case": left - skipped - owed,
            }
            rest = "".join(f"; {len(group)} {words}" for words, group in groups.items() if group)
            lines.append(f"{_short(kernel)}: {len(listed - left)} of {len(listed)} checked{rest}")
        return lines


def launched(attempts: Sequence[Attempt]) -> list[Configuration]:
    kept = (one for one in attempts if dataclasses.replace(one, skipped=True) not in attempts)
    return list(dict.fromkeys(Configuration(one.kernel, one.configuration) for one in kept))


def named_in(verdict: Verdict) -> Verdict:
    """With the configurations that were launched at the end of its failure's message."""
    if not verdict.mismatch or not verdict.attempts:
        return verdict
    lines = [f"  autotune: {_short(kernel)} with {settings}" for kernel, settings in launched(verdict.attempts)]
    message = "\n".join([verdict.mismatch.message, *lines])
    return dataclasses.replace(verdict, mismatch=dataclasses.replace(verdict.mismatch, message=message))


def least_number(number: int, attempts: Iterable[Attempt]) -> int:
    """The smallest that selects the same configurations: 0 if no kernel was autotuned."""
    return number % math.lcm(*(len(attempt.offered) for attempt in attempts))


def _short(kernel: str) -> str:
    return kernel.rpartition(".")[2]
