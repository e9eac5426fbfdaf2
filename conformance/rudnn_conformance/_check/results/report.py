"""What a run has found so far, as a table for people and as series for the history."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rudnn_conformance._cases.features import expected_features
from rudnn_conformance._cases.supports import DTYPE_NAMES
from rudnn_conformance._check.batches import Batch, SeriesKey
from rudnn_conformance._check.known.entries import Known, KnownFailure
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.causes import Causes
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._check.results.tally import Tally
from rudnn_conformance._devices.choosing import evidence_of
from rudnn_conformance._judging.configurations import Configuration, Offer
from rudnn_conformance._judging.suite import Operation
from rudnn_conformance._judging.verdict import GIVEN_UP, OUT_OF_TIME, TOO_WIDE
from rudnn_conformance._reporting.status import Status
from rudnn_conformance._reporting.text import aligned
from rudnn_conformance.history import KNOWN_FAILURE, Evidence, Failure, Outcome, Series

HEADINGS = ("suite", "type", "cases", "outcome", "error/bound", "class", "too wide", "evidence")


class Report:
    """`passed` is the verdict, and `str()` gives the table and every distinct failure."""

    def __init__(
        self,
        suite_runs: Mapping[str, SuiteRun],
        batches: Sequence[Batch],
        is_shard: bool = False,
        known: Known | None = None,
    ) -> None:
        self._suite_runs, self._drawn, self._is_shard = suite_runs, list(batches), is_shard
        self.known = known or Known()
        self._operations = {one.suite.name: one.suite for one in batches if isinstance(one.suite, Operation)}
        self._planned: Counter[SeriesKey] = Counter()
        for batch in batches:
            self._planned[batch.series] += batch.size
        self._tallies = {key: Tally() for key in self._planned}
        self.batches: list[tuple[str, Tally]] = []  # those that have run, with their names
        self._grouped: Causes | None = None

    def add(self, batch: Batch, tally: Tally) -> None:
        if batch.searches:  # it ends early on a failure, or where its strata hold few cases
            self._planned[batch.series] += tally.outcomes.total() - batch.size
        if tally.spares:
            self._planned[batch.series] += len(tally.spares)
            self._drawn.append(dataclasses.replace(batch, draws=tuple(tally.spares)))
        self._tallies[batch.series].add(tally)
        self.batches.append((batch.name, tally))
        self._grouped = None

    def added_batches(self) -> Iterator[Batch]:
        """Further cases, until each autotune configuration has had one in each type. Run each before the next."""
        for key in self._tallies:
            tried: set[tuple[Configuration, Offer]] = set()
            while owed := next((item for item in self._owed(key).items() if item not in tried), None):
                tried.add(owed)
                configuration, offer = owed
                batch, draw = next(
                    (one, draw)
                    for one in self._drawn
                    if one.series == key
                    for draw in one.draws
                    if draw.case == offer.case
                )
                self._planned[key] += 1
                purpose = f"{configuration.kernel} with {configuration.settings}"
                yield dataclasses.replace(batch, draws=(draw,), first_number=offer.number, label=purpose)

    @property
    def planned(self) -> int:
        """How many cases the run has, with those added so far in place of declined ones or for autotuners."""
        return self._planned.total()

    @property
    def passed(self) -> bool:
        """Nothing failed, the run came to its end, and something was checked, with all that was declared explicitly."""
        return self.status is Status.PASSED and not self.known.stands

    @property
    def status(self) -> Status:
        """Known failures do not count against it."""
        total = self.total()
        if total.unaccepted:
            return Status.FAILED
        has_gaps = self.missed() or any(map(self._unmet, self._suite_runs)) or any(map(self._too_wide, self._tallies))
        return Status.INCOMPLETE if has_gaps or not total.checked else Status.PASSED

    def __bool__(self) -> bool:
        return self.passed

    @property
    def precision(self) -> str | None:
        """The tightest class that the subject meets: "strict", "relaxed" or None."""
        return self.total().tightest_class

    @property
    def failures(self) -> list[Finding]:
        return self._causes().distinct

    def failures_in(self, tally: Tally) -> list[Finding]:
        """Those of `failures` that a part of the run met."""
        return self._causes().behind(tally.findings, tally.sightings)

    def total(self, keys: Iterable[SeriesKey] | None = None) -> Tally:
        total = Tally()
        for key in self._tallies if keys is None else keys:
            total.add(self._tallies[key])
        return total

    def total_of(self, suite: str) -> Tally:
        return self.total(key for key in self._tallies if key.suite == suite)

    def missed(self, keys: Iterable[SeriesKey] | None = None) -> int:
        """How many cases the run did not get to, or gave up."""
        keys = list(self._tallies if keys is None else keys)
        total, owed = self.total(keys), sum(len(self._owed(key)) for key in keys)
        return sum(self._planned[key] for key in keys) - total.outcomes.total() + total.given_up + owed

    def series(self, key: SeriesKey) -> Series:
        tally, suite_run = self._tallies[key], self._suite_runs[key.suite]
        outcome, missed = self._outcome([key]), self.missed([key])
        reasons = sorted({why for _, why in tally.reasons})
        if missed and not (reasons := [why for why in reasons if why.startswith(GIVEN_UP) and why != OUT_OF_TIME]):
            reasons = [f"{missed} of {self._planned[key] + len(self._owed(key))} cases were not reached"]
        notes = {"precision": tally.tightest_class} if tally.tightest_class and tally.elements else {}
        if tally.checked and not key.tracked_case:
            remarks = {"never checked": self._never_checked(key.suite), "autotune": tally.coverage.summaries()}
            notes |= {name: ", ".join(words) for name, words in remarks.items() if words}
        notes |= {"warnings": "\n".join(sorted(tally.warnings))} if tally.warnings else {}
        if tally.checked and not missed and (unmet := self._unmet(key.suite)):
            reasons.insert(0, f"declared but never checked: {', '.join(unmet)}")
        reasons += [f"for {name}, {TOO_WIDE}" for name in self._too_wide(key)]
        figures: dict[str, float] = {name: n for name in ("unsupported", "not_run") if (n := tally.outcomes[name])}
        if accepted := tally.accepted.total():
            figures["known_failures"] = accepted
            reasons.insert(0, f"{accepted} of {tally.outcomes['failed']} failed cases are known failures")
        if tally.elements:
            figures["too_wide_share"] = tally.wide / tally.elements
        return Series(
            suite=key.suite,
            evidence=_evidence(suite_run),
            outcome=outcome,
            subject=suite_run.subject_name,
            case=key.tracked_case,
            dtype=key.dtype,
            target=suite_run.settings.emulated,
            cases=tally.checked,
            reason="; ".join(reasons[:3]),
            worst_share=None if key.tracked_case else tally.worst_ratio,
            accuracy=tally.accuracy,
            peers=tally.peers,
            failures=(*(one.as_failure() for one in self.failures_in(tally)), *self._known_failures(tally).values()),
            strata=dict(sorted(tally.strata.items())),
            figures=figures,
            notes=notes,
        )

    def all_series(self) -> list[Series]:
        undeclared = [
            Series(
                name,
                _evidence(one),
                "unsupported",
                one.subject_name,
                dtype=dtype,
                target=one.settings.emulated,
                reason="not declared",
            )
            for name, one in self._suite_runs.items()
            for dtype in DTYPE_NAMES
            if dtype not in one.settings.supports.dtypes
        ]
        return [*map(self.series, self._tallies), *undeclared]

    def rows(self) -> list[tuple[str, ...]]:
        """One row under HEADINGS for each suite and type."""
        rows: list[tuple[str, ...]] = []
        for name, suite_run in self._suite_runs.items():
            for dtype in dict.fromkeys([*DTYPE_NAMES, *(key.dtype for key in self._tallies)]):
                keys = [key for key in self._tallies if (key.suite, key.dtype) == (name, dtype)]
                if keys:
                    tally = self.total(keys)
                    outcome = self._outcome(keys).replace("_", " ")
                    outcome = "known failure" if tally.accepted and not tally.unaccepted else outcome
                    rows.append((name, dtype, str(tally.checked), outcome, *_figures(tally), _evidence(suite_run)))
        return rows

    def conclusion(self) -> str:
        """What goes under the table: the failures, what was left out, and the verdict."""
        total, failures = self.total(), self.failures
        parts = [f"{number}. {finding}" for number, finding in enumerate(failures, 1)]
        names = {entry: failure.name for entry, failure in self._known_failures(total).items()}
        parts += self.known.paragraphs(total.accepted, names)
        left_out = [
            f"{_cases(count)} {outcome.replace('_', ' ')}: {why}"
            for (outcome, why), count in total.reasons.most_common()
        ]
        if unreached := self.missed() - total.given_up:
            left_out.insert(0, f"{_cases(unreached)} not run: not reached")
        if left_out:
            more = [f"and {len(left_out) - 10} more reasons"] if len(left_out) > 10 else []
            parts.append("\n".join(left_out[:10] + more))
        parts += [f"warning: {warning}" for warning in sorted(total.warnings)]
        tuned = [
            f"  {key.dtype}, {summary}"
            for key, tally in self._tallies.items()
            for summary in tally.coverage.summaries()
            if not key.tracked_case
        ]
        parts += ["\n".join(["Autotune configurations:", *tuned])] if tuned else []
        return "\n\n".join([*parts, self.verdict()])

    def verdict(self) -> str:
        return self._verdict(self.total(), len(self.failures))

    def __str__(self) -> str:
        return f"{aligned([HEADINGS, *self.rows()])}\n\n{self.conclusion()}"

    __repr__ = __str__  # so that a prompt or a notebook shows it

    def _known_failures(self, tally: Tally) -> dict[KnownFailure, Failure]:
        """One for each entry: the first case that it accepted."""
        failures: dict[KnownFailure, Failure] = {}
        for one in tally.sightings:
            if one.finding and (entry := one.entry) and entry not in failures:
                failure = one.finding.as_failure()
                message = f"{KNOWN_FAILURE} ({self.known.title(entry)}): {failure.message}"
                failures[entry] = dataclasses.replace(failure, message=message)
        return failures

    def _causes(self) -> Causes:
        if self._grouped is None:
            total = self.total()
            self._grouped = Causes(total.findings, total.sightings)
        return self._grouped

    def _outcome(self, keys: list[SeriesKey]) -> Outcome:
        outcome = self.total(keys).outcome
        is_short = (
            self.missed(keys) or any(map(self._too_wide, keys)) or (outcome == "passed" and self._unmet(keys[0].suite))
        )
        return "not_run" if outcome != "failed" and is_short else outcome

    def _too_wide(self, key: SeriesKey) -> list[str]:
        """The results of an outside operation whose bounds mostly prove nothing, as after a division by zero."""
        is_outside = self._suite_runs[key.suite].operation is not None
        return [name for name, excess in self._tallies[key].wide_excess.items() if is_outside and excess > 0]

    def _owed(self, key: SeriesKey) -> dict[Configuration, Offer]:
        return {} if key.tracked_case else self._tallies[key].coverage.owed()

    def _never_checked(self, suite: str) -> dict[str, bool]:
        """The features that someone else's function was held to, each with whether it was declared explicitly."""
        settings, operation = self._suite_runs[suite].settings, self._operations.get(suite)
        if not settings.foreign or not operation:
            return {}
        tallies = {key: tally for key, tally in self._tallies.items() if key.suite == suite}
        checked = {name for tally in tallies.values() for name in tally.features_checked}
        sent = {name for key, tally in tallies.items() if not key.tracked_case for name in tally.features_sent}
        expected = expected_features(operation.features, settings.supports, sent, operation.differentiable)
        return {
            name: explicit
            for name, explicit in expected.items()
            if name not in checked and (name in sent or not self._is_shard)  # the rest may lie in another shard
        }

    def _unmet(self, suite: str) -> list[str]:
        return [name for name, explicit in self._never_checked(suite).items() if explicit]

    def _features(self, explicit: bool) -> str:
        named = {
            suite: ", ".join(name for name, declared in self._never_checked(suite).items() if declared == explicit)
            for suite in self._suite_runs
        }
        return "; ".join(
            f"{names} (of {suite})" if len(named) > 1 else names for suite, names in named.items() if names
        )

    def _verdict(self, total: Tally, failures: int) -> str:
        checked, missed = _cases(total.checked), self.missed()
        counts = {"unsupported": total.outcomes["unsupported"]}
        counts["not run"] = missed + total.outcomes["not_run"] - total.given_up
        left_out = [f"{count} {words}" for words, count in counts.items() if count]
        gaps = f" Other cases: {', '.join(left_out)}." if left_out else ""
        for explicit, heading in ((True, "Declared but never checked"), (False, "Never checked")):
            if total.checked and (features := self._features(explicit)):
                gaps += f" {heading}: {features}."
        if wide := dict.fromkeys(f"{name} in {key.dtype}" for key in self._tallies for name in self._too_wide(key)):
            gaps += f" For most elements of {', '.join(wide)}, {TOO_WIDE}."
        if accepted := total.accepted.total():
            gaps = f" Known failures: {_cases(accepted)}.{gaps}"
        if self.known.gone:
            gaps += f" Known failures that have gone: {self.known.gone}."
        met = f"Tightest precision class met: {total.tightest_class or 'none'}."
        if failures:
            ways = "1 way" if failures == 1 else f"{failures} distinct ways"
            return Status.FAILED.line(f"{total.unaccepted} of {checked} failed, in {ways}.{gaps} {met}")
        none = "no new failure" if self.known.stands else "no failure"
        if missed or (total.checked and self.status is not Status.PASSED):
            return Status.INCOMPLETE.line(f"{none} in the {checked} checked.{gaps}")
        if not total.checked:
            return f"NOTHING CHECKED: no case could be run.{gaps}"
        if total.tightest_class == "relaxed":
            met += " Require strict precision to see why."
        if emulated := next((one.settings.emulated for one in self._suite_runs.values()), ""):
            checked += f", on an emulated {emulated} and not on a GPU"
        if self.known.stands:
            return f"KNOWN FAILURES ONLY: {none} in {checked}.{gaps}"
        return Status.PASSED.line(f"{checked}.{gaps} {met}")


def _evidence(suite_run: SuiteRun) -> Evidence:
    return evidence_of(suite_run.settings.device)


def _figures(tally: Tally) -> tuple[str, str, str]:
    if tally.worst_ratio is None:
        return ("exact" if tally.outcome == "passed" else "-"), "-", "-"
    ratio = f"{tally.worst_ratio:.2f}" if tally.worst_ratio < 100 else f"{tally.worst_ratio:.1e}"
    return ratio, tally.tightest_class or "none", f"{tally.wide / tally.elements:.1%}"


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"
