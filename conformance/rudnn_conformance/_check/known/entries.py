"""Known failures, and which failing cases they accept."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.known.conditions import When, fields_of, fits
from rudnn_conformance._check.requests import CaseRequest, SuiteRun
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.verdict import Mismatch, Verdict
from rudnn_conformance._plain import from_plain, require_known_keys, to_plain

NEVER_ACCEPTED = "hang"  # after some hangs, cases are skipped on the grounds that the run has failed


class RunIdentity(NamedTuple):
    """The runs that an entry is for. In any other, its case may be invalid or its failure mean something else."""

    suite: str
    subject: str
    device: str
    precision: str
    supports: dict[str, Any]

    @classmethod
    def of(cls, run: SuiteRun) -> "RunIdentity":
        settings = run.settings
        return cls(run.suite, run.subject_name, settings.device, settings.precision, to_plain(settings.supports))


class Way(NamedTuple):
    """How a case fails, its hints aside."""

    check: str
    result: str
    symptom: str

    @classmethod
    def of(cls, mismatch: Mismatch) -> "Way":
        place = f" at {mismatch.place}" if mismatch.place else ""
        return cls(mismatch.check, mismatch.output, mismatch.symptom + place)


@dataclass(frozen=True, eq=False)
class KnownFailure:
    scope: RunIdentity
    way: Way
    hint: str  # empty for a failure that has none
    when: When
    case: dict[str, Any]  # its own, as plain data
    reason: str = ""

    def describes(self, case: Case, mismatch: Mismatch) -> bool:
        return Way.of(mismatch) == self.way and fits(self.when, fields_of(case))

    def accepts(self, case: Case, mismatch: Mismatch) -> bool:
        return self.hint in (mismatch.hints or ("",)) and self.describes(case, mismatch)


@dataclass
class Known:
    """The entries of one file. An entry accepts nothing until `confirm` has seen its own case fail as it says."""

    name: str = ""
    entries: Sequence[KnownFailure] = ()
    _standing: list[KnownFailure] = field(default_factory=list)
    _gone: list[KnownFailure] = field(default_factory=list)
    _unused: dict[KnownFailure, str] = field(default_factory=dict)  # with why

    @property
    def gone(self) -> int:
        return len(self._gone)

    def own_cases(self, suite_run: SuiteRun, case_type: type[Case]) -> dict[KnownFailure, Case]:
        """Of the entries for this run. Raises CannotRunError for one that does not fit the suite."""
        cases = {}
        for entry in self.entries:
            if entry.scope == RunIdentity.of(suite_run):
                try:
                    cases[entry] = case = from_plain(case_type, entry.case)
                    require_known_keys(entry.when, list(fields_of(case)))
                    if not fits(entry.when, fields_of(case)):
                        raise ValueError("its own case does not meet its conditions under [failure.when]")
                except ValueError as error:
                    raise CannotRunError(f"{self.title(entry)}: {error}") from error
        return cases

    def confirm(self, suite_run: SuiteRun, case_type: type[Case], judge: Callable[[CaseRequest], Verdict]) -> None:
        """Once its own case is mended, whatever else an entry describes is another fault."""
        ours = RunIdentity.of(suite_run)
        for entry in self.entries:
            differing = [
                name for name, one, other in zip(RunIdentity._fields, entry.scope, ours, strict=True) if one != other
            ]
            if differing and "suite" not in differing:
                self._unused[entry] = f"it differs from this run in its {' and '.join(differing)}"
        for entry, case in self.own_cases(suite_run, case_type).items():
            verdict = judge(CaseRequest(suite_run, case))
            if verdict.outcome == "passed":
                self._gone.append(entry)
            elif not verdict.mismatch:
                self._unused[entry] = f"its own case was {verdict.outcome.replace('_', ' ')}: {verdict.reason}"
            elif entry.accepts(case, verdict.mismatch):
                self._standing.append(entry)
            else:
                self._unused[entry] = "its own case now fails in another way"

    def accepting(self, suite: str, case: Case, mismatch: Mismatch | None) -> KnownFailure | None:
        return next((one for one in self._of(suite) if mismatch and one.accepts(case, mismatch)), None)

    def describes(self, suite: str, case: Case, mismatch: Mismatch) -> bool:
        """Whatever the hints, which are not sought while shrinking."""
        return any(entry.describes(case, mismatch) for entry in self._of(suite))

    @property
    def stands(self) -> bool:
        """Whether the function is known to be wrong, even if no case of this shard shows it."""
        return bool(self._standing)

    def title(self, entry: KnownFailure) -> str:
        return f"{self.name}, entry {self.entries.index(entry) + 1}"

    def summary(self, entry: KnownFailure) -> str:
        check, result, _ = entry.way
        reason = f" ({entry.reason})" if entry.reason else ""
        return f"{self.title(entry)}: {entry.scope.suite} fails the {check} check on {result}{reason}"

    def paragraphs(self, accepted: Counter[KnownFailure], names: Mapping[KnownFailure, str]) -> list[str]:
        """For the report. `accepted` counts each entry's cases, and `names` has the name of one to replay."""
        standing = [
            f"{self.summary(one)}; cases: {accepted[one]}" + (f"; name: {names[one]}" if one in names else "")
            for one in self._standing
        ]
        groups = {
            "Known failures, accepted:": standing,
            "Known failures that have gone. Their own cases pass, so delete them:": [*map(self.summary, self._gone)],
            "Known failures that were not used:": [f"{self.title(one)}: {why}" for one, why in self._unused.items()],
        }
        return ["\n  ".join([heading, *lines]) for heading, lines in groups.items() if lines]

    def _of(self, suite: str) -> Iterable[KnownFailure]:
        return (entry for entry in self._standing if entry.scope.suite == suite)
