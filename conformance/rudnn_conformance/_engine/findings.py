"""Distinct failures: which failing cases are one fault seen again, and which are news."""

import bisect
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from rudnn_conformance._engine.candidate import Candidate
from rudnn_conformance._engine.case import Case
from rudnn_conformance._engine.replay import replay_command
from rudnn_conformance._engine.verdict import Mismatch
from rudnn_conformance.history import Failure

_SIZE_CLASSES = (32, 512)  # a fault that needs several tiles, or a long row, is not one that shows in a tiny case
_DECLARE = (
    "If this input is out of scope, raise NotImplementedError for it, or declare what is supported: "
    "Supports(...) in Python, or --dtypes, --head-sizes, --features, --layouts and --no-gradients."
)


@dataclass(frozen=True)
class Finding:
    candidate: Candidate
    case: Case
    mismatch: Mismatch

    def explains(self, other: "Finding") -> bool:
        """Whether `other` fails in the same way, on a case that has everything that this one needed."""
        hints = set(other.mismatch.hints)
        return (
            (self.candidate, self.mismatch.kind) == (other.candidate, other.mismatch.kind)
            and (not hints or not hints.isdisjoint(self.mismatch.hints))
            and self.lies_within(other.case)
        )

    def lies_within(self, case: Case) -> bool:
        theirs = _size_classes(case)
        no_larger = all(size <= theirs.get(name, 0) for name, size in _size_classes(self.case).items())
        return no_larger and _traits(self.case) <= _traits(case)

    def as_failure(self) -> Failure:
        mismatch = self.mismatch
        advice = (_DECLARE,) if mismatch.check == "exception" and self.candidate.scope.foreign else ()
        return Failure(
            check=mismatch.check,
            message=mismatch.message,
            case=str(self.case) or "every field at its default",
            replay=replay_command(self.candidate, self.case),
            diagnosis=" ".join(mismatch.hints + advice),
            worst=mismatch.worst,
            heat_map=mismatch.heat_map,
        )

    def __str__(self) -> str:
        failure = self.as_failure()
        lines = [f"{self.candidate.suite} fails the {failure.check} check", f"  {failure.message}"]
        lines.append(f"  case: {failure.case}")
        if failure.diagnosis:
            lines.append(f"  hint: {failure.diagnosis}")
        return "\n".join([*lines, f"  {failure.replay}"])


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The simplest finding of each fault."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=_simplicity):
        if not any(known.explains(finding) for known in kept):
            kept.append(finding)
    return kept


def _simplicity(finding: Finding) -> tuple[object, ...]:
    case = finding.case
    return len(_traits(case)), sum(_size_classes(case).values()), not finding.mismatch.hints, len(str(case)), str(case)


def _traits(case: Case) -> set[str]:
    """The two half types count as one, since shrinking turns one into the other."""
    return {trait.replace("bfloat16", "float16") for trait in case.traits()}


def _size_classes(case: Case) -> dict[str, int]:
    classes = {}
    for field in dataclasses.fields(case):
        value = getattr(case, field.name)
        sizes = [size for size in (value if isinstance(value, tuple) else (value,)) if type(size) is int]
        if sizes and field.name != "seed":
            classes[field.name] = bisect.bisect_left(_SIZE_CLASSES, max(sizes))
    return classes
