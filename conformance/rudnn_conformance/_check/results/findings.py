"""A failing case, as a report shows it."""

import bisect
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.case_file import replay_command
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.sizes import sizes_of
from rudnn_conformance._judging.verdict import Mismatch
from rudnn_conformance.history import Failure

_SIZE_CLASSES = (32, 512)  # a fault that needs several tiles, or a long row, is not one that shows in a tiny case
_DECLARE = (
    "If this input is out of scope, raise NotImplementedError for it, or declare what is supported: "
    "Supports(...) in Python, or --dtypes, --head-sizes, --features, --layouts and --no-gradients."
)


@dataclass(frozen=True)
class Outline:
    """A case with its details left out: its traits, and how large each of its sizes roughly is."""

    traits: frozenset[str]
    sizes: Counter[str]

    @classmethod
    def of(cls, case: Case) -> "Outline":
        sizes = Counter({name: bisect.bisect_left(_SIZE_CLASSES, max(some)) for name, some in sizes_of(case).items()})
        # The two half types count as one, since shrinking turns one into the other.
        return cls(frozenset(trait.replace("bfloat16", "float16") for trait in case.traits()), sizes)

    def __le__(self, other: "Outline") -> bool:
        return self.traits <= other.traits and self.sizes <= other.sizes

    def __and__(self, other: "Outline") -> "Outline":
        return Outline(self.traits & other.traits, self.sizes & other.sizes)


@dataclass(frozen=True)
class Finding:
    suite_run: SuiteRun
    case: Case
    mismatch: Mismatch
    features: frozenset[str] = field(default=frozenset(), compare=False)  # that the subject was sent
    other_ways: tuple[str, ...] = ()  # in which such cases fail, and which are not listed apart

    def explains(self, other: "Finding") -> bool:
        """Whether `other` fails in the same way, on a case that has everything that this one needed."""
        hints = set(other.mismatch.hints)
        return (
            (self.suite_run, self.mismatch.root_kind) == (other.suite_run, other.mismatch.root_kind)
            and (not hints or not hints.isdisjoint(self.mismatch.hints))
            and (self.mismatch.located or self.outline <= other.outline)
            and not self._spares(other)
        )

    def _spares(self, other: "Finding") -> bool:
        """Whether the mistakes that fit this one are known to leave the other case right."""
        # A mistake such as TF32 only widens a bound, so its model does not show which cases it reaches.
        mistakes, theirs = set(self.mismatch.hints) & set(self.mismatch.suspects.harmful), other.mismatch.suspects
        if not mistakes or not theirs.elements or other.mismatch.source:
            return False
        if not mistakes.isdisjoint((*theirs.harmful, *other.mismatch.hints)):
            return False
        # Where a mistake was not modelled, only traits can tell that it applies.
        return mistakes <= set(theirs.tried) or not self.outline.traits

    @cached_property
    def outline(self) -> Outline:
        return Outline.of(self.case)

    def as_failure(self) -> Failure:
        mismatch = self.mismatch
        may_be_refusal = mismatch.check == "exception" and not mismatch.out_of_bounds
        advice = (_DECLARE,) if may_be_refusal and self.suite_run.settings.foreign else ()
        timeout = f" --timeout {mismatch.timeout:g}" if mismatch.timeout else ""
        others = f"\n  also in such cases: {'; '.join(self.other_ways)}" if self.other_ways else ""
        return Failure(
            check=mismatch.check,
            message=mismatch.message + others,
            case=str(self.case) or "every field at its default",
            replay=replay_command(self.suite_run, self.case) + timeout,
            diagnosis=" ".join(mismatch.hints + advice),
            worst=mismatch.worst,
            heat_map=mismatch.heat_map,
        )

    def __str__(self) -> str:
        failure = self.as_failure()
        lines = [f"{self.suite_run.suite} fails the {failure.check} check", f"  {failure.message}"]
        lines.append(f"  case: {failure.case}")
        if failure.diagnosis:
            lines.append(f"  hint: {failure.diagnosis}")
        return "\n".join([*lines, f"  name: {failure.name}", f"  {failure.replay}"])
