"""What is kept of every checked case, so that failures can be weighed against the whole run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.features import head_size_feature
from rudnn_conformance._check.known.entries import KnownFailure
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.findings import Finding, Outline
from rudnn_conformance._check.sizes import sizes_of
from rudnn_conformance._judging.configurations import least_number
from rudnn_conformance._judging.verdict import Mismatch, Verdict


@dataclass(frozen=True)
class Sighting:
    """A case that passed or failed, as it was drawn."""

    suite_run: SuiteRun
    case: Case
    features: frozenset[str]  # that the subject was sent
    mismatch: Mismatch | None
    entry: KnownFailure | None = None  # the known failure that accepted it
    is_set_aside: bool = False  # its failure was not shrunk, since it seemed to repeat a finding

    @classmethod
    def of(cls, suite_run: SuiteRun, case: Case, verdict: Verdict) -> "Sighting":
        plainest = replace(case, autotune=least_number(case.autotune, verdict.attempts))
        return cls(suite_run, plainest, frozenset(verdict.features), verdict.mismatch)

    @cached_property
    def finding(self) -> Finding | None:
        return Finding(self.suite_run, self.case, self.mismatch, self.features) if self.mismatch else None

    @cached_property
    def facts(self) -> frozenset[str]:
        return facts_of(self.case, self.features)

    @cached_property
    def details(self) -> frozenset[str]:
        return details_of(self.case)

    def without_heat_map(self) -> "Sighting":
        """For a failure that will never be shown. A long run has thousands."""
        return replace(self, mismatch=self.mismatch and replace(self.mismatch, heat_map=None))


def set_aside_in(sightings: Iterable[Sighting]) -> list[Finding]:
    return [one.finding for one in sightings if one.finding and one.is_set_aside]


def details_of(case: Case) -> frozenset[str]:
    """What its facts leave out, and a fault may yet depend on: which half type it has, and how many axes."""
    return frozenset([case.dtype, *(f"{name} has {len(sizes)}" for name, sizes in sizes_of(case).items())])


def facts_of(case: Case, features: frozenset[str] = frozenset()) -> frozenset[str]:
    """Its outline as one set, in which cases with different masks, say, still share that they have a mask."""
    outline = Outline.of(case)
    fields = {trait.partition("=")[0] for trait in outline.traits}
    sizes = {f"{name} past class {below}" for name, size in outline.sizes.items() for below in range(size)}
    in_outline = (case.dtype, head_size_feature(0).removesuffix("0"))
    sent = {f"sends {name}" for name in features if not name.startswith(in_outline)}
    return outline.traits | fields | sizes | sent
