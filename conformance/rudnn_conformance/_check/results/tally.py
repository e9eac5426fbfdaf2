"""The verdicts of many cases, added up."""

from collections import Counter
from dataclasses import dataclass, field

from rudnn_conformance._cases.settings import PRECISIONS
from rudnn_conformance._check.known.entries import KnownFailure
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._check.results.sightings import Sighting
from rudnn_conformance._check.search import Draw
from rudnn_conformance._judging.configurations import Coverage
from rudnn_conformance._judging.verdict import GIVEN_UP, Verdict
from rudnn_conformance.history import Accuracy, Outcome, Peer


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    strata: Counter[str] = field(default_factory=Counter)  # cases checked in each
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)  # (outcome, why) of the cases not checked
    worst_ratio: float | None = None
    elements: int = 0
    wide: int = 0
    wide_excess: Counter[str] = field(default_factory=Counter)  # by result: its wide elements, less its others
    classes: set[str] = field(default_factory=lambda: set(PRECISIONS))
    findings: list[Finding] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)  # one for each case of a subject that was checked
    accuracy: Accuracy | None = None  # of a tracked case
    peers: dict[str, Peer] = field(default_factory=dict)
    features_sent: set[str] = field(default_factory=set)
    features_checked: set[str] = field(default_factory=set)
    coverage: Coverage = field(default_factory=Coverage)
    warnings: set[str] = field(default_factory=set)
    seconds: float = 0.0
    spares: list[Draw] = field(default_factory=list)  # sent in place of refused cases

    @classmethod
    def of(cls, verdict: Verdict, stratum: str) -> "Tally":
        checked = verdict.outcome in ("passed", "failed")
        wide_excess: Counter[str] = Counter()
        for name, elements, wide in verdict.wide_by_result:
            wide_excess[name] += 2 * wide - elements
        return cls(
            outcomes=Counter([verdict.outcome]),
            strata=Counter([stratum] if checked else []),
            reasons=Counter([] if checked else [(verdict.outcome, verdict.reason)]),
            worst_ratio=verdict.worst_ratio,
            elements=verdict.elements,
            wide=verdict.wide,
            wide_excess=wide_excess,
            classes=set(verdict.classes),
            features_sent=set(verdict.features),
            features_checked=set(verdict.features if checked else ()),
        )

    def add(self, other: "Tally") -> None:
        self.outcomes += other.outcomes
        self.strata += other.strata
        self.reasons += other.reasons
        if other.worst_ratio is not None:
            self.worst_ratio = max(self.worst_ratio or 0.0, other.worst_ratio)
        self.elements += other.elements
        self.wide += other.wide
        self.wide_excess.update(other.wide_excess)
        self.classes &= other.classes
        self.findings += [finding for finding in other.findings if finding not in self.findings]
        self.sightings += other.sightings
        self.accuracy = self.accuracy or other.accuracy
        self.peers |= other.peers
        self.features_sent |= other.features_sent
        self.features_checked |= other.features_checked
        self.coverage.add(other.coverage)
        self.warnings |= other.warnings
        self.seconds += other.seconds
        self.spares += other.spares

    @property
    def accepted(self) -> Counter[KnownFailure]:
        """How many of the failed cases each known failure accepted."""
        return Counter(one.entry for one in self.sightings if one.entry)

    @property
    def unaccepted(self) -> int:
        return self.outcomes["failed"] - self.accepted.total()

    @property
    def checked(self) -> int:
        return self.outcomes["passed"] + self.outcomes["failed"]

    @property
    def given_up(self) -> int:
        """How many cases were not run for a reason that leaves the run incomplete."""
        return sum(n for (outcome, why), n in self.reasons.items() if outcome == "not_run" and why.startswith(GIVEN_UP))

    @property
    def why_unchecked(self) -> str:
        return "; ".join(f"{outcome.replace('_', ' ')}: {why}" for outcome, why in self.reasons)

    @property
    def outcome(self) -> Outcome:
        if self.outcomes["failed"]:
            return "failed"
        if self.outcomes["passed"]:
            return "passed"
        return "unsupported" if self.outcomes["unsupported"] else "not_run"

    @property
    def tightest_class(self) -> str | None:
        return next((name for name in PRECISIONS if name in self.classes), None) if self.checked else None
