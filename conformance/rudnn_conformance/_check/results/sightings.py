"""What is kept of every checked case, so that failures can be weighed against the whole run."""

import math
from dataclasses import dataclass, replace

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.features import head_size_feature
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.findings import Finding, Outline, sizes_of
from rudnn_conformance._judging.verdict import Mismatch, Verdict


@dataclass(frozen=True)
class Sighting:
    suite_run: SuiteRun
    facts: frozenset[str]
    traits: int  # how many; the plainest cases have fewest
    volume: int  # the product of the case's sizes
    mismatch: Mismatch | None
    set_aside: Finding | None = None  # a failure that was not shrunk, since it seemed to repeat a known one

    @classmethod
    def of(cls, suite_run: SuiteRun, case: Case, verdict: Verdict, set_aside: Finding | None = None) -> "Sighting":
        volume = math.prod(max(1, size) for size in sizes_of(case).values())
        mismatch = verdict.mismatch and replace(verdict.mismatch, heat_map=None)
        return cls(
            suite_run, facts_of(case, frozenset(verdict.features)), len(case.traits()), volume, mismatch, set_aside
        )


def facts_of(case: Case, features: frozenset[str] = frozenset()) -> frozenset[str]:
    """Its outline as one set, in which cases with different masks, say, still share that they have a mask."""
    outline = Outline.of(case)
    fields = {trait.partition("=")[0] for trait in outline.traits}
    sizes = {f"{name} past class {below}" for name, size in outline.sizes.items() for below in range(size)}
    in_outline = (case.dtype, head_size_feature(0).removesuffix("0"))
    sent = {f"sends {name}" for name in features if not name.startswith(in_outline)}
    return outline.traits | fields | sizes | sent
