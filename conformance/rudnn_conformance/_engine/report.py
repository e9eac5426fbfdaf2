"""What a run has found so far, as a table for people and as series for the history."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rudnn_conformance._engine.batches import Batch, SeriesKey
from rudnn_conformance._engine.candidate import Candidate
from rudnn_conformance._engine.checker import OUT_OF_TIME
from rudnn_conformance._engine.devices import evidence_of
from rudnn_conformance._engine.findings import Finding, distinct
from rudnn_conformance._engine.supports import DTYPE_NAMES
from rudnn_conformance._engine.tally import Tally
from rudnn_conformance._engine.verdict import NOT_EMULATED, TOO_WIDE
from rudnn_conformance.history import Evidence, Outcome, Series

HEADINGS = ("suite", "type", "cases", "outcome", "error/bound", "class", "too wide", "evidence")


class Report:
    """`passed` is the verdict, and `str()` gives the table and every distinct failure."""

    def __init__(self, candidates: Mapping[str, Candidate], batches: Iterable[Batch]) -> None:
        self._candidates = candidates
        self._planned: Counter[SeriesKey] = Counter()
        for batch in batches:
            self._planned[batch.series] += len(batch.draws)
        self._tallies = {key: Tally() for key in self._planned}

    def add(self, key: SeriesKey, tally: Tally) -> None:
        self._tallies[key].add(tally)

    @property
    def passed(self) -> bool:
        """Nothing failed, something was checked, and the run came to its end."""
        return self.total().outcome == "passed" and not self.missed()

    def __bool__(self) -> bool:
        return self.passed

    @property
    def precision(self) -> str | None:
        """The tightest class that the subject meets: "strict", "relaxed" or None."""
        return self.total().tightest_class

    @property
    def failures(self) -> list[Finding]:
        return distinct(self.total().findings)

    def total(self, keys: Iterable[SeriesKey] | None = None) -> Tally:
        total = Tally()
        for key in self._tallies if keys is None else keys:
            total.add(self._tallies[key])
        return total

    def missed(self, keys: Iterable[SeriesKey] | None = None) -> int:
        """How many cases the run did not get to, the emulator could not finish, or the bounds could not judge."""
        keys = list(self._tallies if keys is None else keys)
        total = self.total(keys)
        unjudged = (OUT_OF_TIME, NOT_EMULATED, TOO_WIDE)
        given_up = sum(n for (_, why), n in total.reasons.items() if why.startswith(unjudged))
        return sum(self._planned[key] for key in keys) - total.outcomes.total() + given_up

    def series(self, key: SeriesKey) -> Series:
        tally, candidate = self._tallies[key], self._candidates[key.suite]
        outcome, missed = self._outcome([key]), self.missed([key])
        reasons = sorted({why for _, why in tally.reasons})
        if missed and not (reasons := [why for why in reasons if why.startswith((NOT_EMULATED, TOO_WIDE))]):
            reasons = [f"{missed} of {self._planned[key]} cases were not reached"]
        figures: dict[str, float] = {name: n for name in ("unsupported", "not_run") if (n := tally.outcomes[name])}
        if tally.elements:
            figures["too_wide_share"] = tally.wide / tally.elements
        return Series(
            suite=key.suite,
            evidence=_evidence(candidate),
            outcome=outcome,
            subject=candidate.subject_name,
            case=key.tracked_case,
            dtype=key.dtype,
            target=candidate.scope.emulated,
            cases=tally.checked,
            reason="; ".join(reasons[:3]),
            worst_share=None if key.tracked_case else tally.worst_ratio,
            accuracy=tally.accuracy,
            peers=tally.peers,
            failures=tuple(finding.as_failure() for finding in distinct(tally.findings)),
            strata=dict(sorted(tally.strata.items())),
            figures=figures,
            notes={"precision": tally.tightest_class} if tally.tightest_class and tally.elements else {},
        )

    def all_series(self) -> list[Series]:
        undeclared = [
            Series(
                name,
                _evidence(one),
                "unsupported",
                one.subject_name,
                dtype=dtype,
                target=one.scope.emulated,
                reason="not declared",
            )
            for name, one in self._candidates.items()
            for dtype in DTYPE_NAMES
            if dtype not in one.scope.supports.dtypes
        ]
        return [*map(self.series, self._tallies), *undeclared]

    def rows(self) -> list[tuple[str, ...]]:
        """One row under HEADINGS for each suite and type."""
        rows: list[tuple[str, ...]] = []
        for name, candidate in self._candidates.items():
            for dtype in dict.fromkeys([*DTYPE_NAMES, *(key.dtype for key in self._tallies)]):
                keys = [key for key in self._tallies if (key.suite, key.dtype) == (name, dtype)]
                if keys:
                    tally = self.total(keys)
                    outcome = self._outcome(keys).replace("_", " ")
                    rows.append((name, dtype, str(tally.checked), outcome, *_figures(tally), _evidence(candidate)))
        return rows

    def conclusion(self) -> str:
        """What goes under the table: the failures, what was left out, and the verdict."""
        total, failures = self.total(), self.failures
        parts = [f"{number}. {finding}" for number, finding in enumerate(failures, 1)]
        left_out = [
            f"{_cases(count)} {outcome.replace('_', ' ')}: {why}"
            for (outcome, why), count in total.reasons.most_common()
        ]
        if left_out:
            more = [f"and {len(left_out) - 10} more reasons"] if len(left_out) > 10 else []
            parts.append("\n".join(left_out[:10] + more))
        return "\n\n".join([*parts, self._verdict(total, len(failures))])

    def __str__(self) -> str:
        return f"{aligned([HEADINGS, *self.rows()])}\n\n{self.conclusion()}"

    __repr__ = __str__  # so that a prompt or a notebook shows it

    def _outcome(self, keys: list[SeriesKey]) -> Outcome:
        outcome = self.total(keys).outcome
        return "not_run" if outcome != "failed" and self.missed(keys) else outcome

    def _verdict(self, total: Tally, failures: int) -> str:
        checked = _cases(total.checked)
        met = f"Tightest precision class met: {total.tightest_class or 'none'}."
        if failures:
            ways = "1 way" if failures == 1 else f"{failures} distinct ways"
            return f"FAILED: {total.outcomes['failed']} of {checked} failed, in {ways}. {met}"
        if missed := self.missed():
            return f"INCOMPLETE: {_cases(missed)} not run; no failure in the {checked} checked."
        if total.tightest_class == "relaxed":
            met += " Require strict precision to see why."
        if emulated := next((one.scope.emulated for one in self._candidates.values()), ""):
            checked += f", on an emulated {emulated} and not on a GPU"
        return f"PASSED: {checked}. {met}" if total.checked else "NOTHING CHECKED: no case could be run."


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _evidence(candidate: Candidate) -> Evidence:
    return evidence_of(candidate.scope.device)


def _figures(tally: Tally) -> tuple[str, str, str]:
    if tally.worst_ratio is None:
        return ("exact" if tally.outcome == "passed" else "-"), "-", "-"
    ratio = f"{tally.worst_ratio:.2f}" if tally.worst_ratio < 100 else f"{tally.worst_ratio:.1e}"
    return ratio, tally.tightest_class or "none", f"{tally.wide / tally.elements:.1%}"


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"
