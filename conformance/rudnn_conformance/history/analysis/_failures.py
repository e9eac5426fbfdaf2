"""The course of a failure. It stands until its own cases pass at a later revision."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rudnn_conformance.history._text import printable
from rudnn_conformance.history.analysis._parts import FailedChecks, moment_of
from rudnn_conformance.history.analysis._revisions import Revision
from rudnn_conformance.history.analysis._tables import RecordedRun
from rudnn_conformance.history.analysis._timeline import Timeline

FAILURE = "failure"  # as a measure
_AS_MANY_CASES = 0.75  # a failing run adds a few cases of its own


@dataclass(frozen=True)
class Course:
    """What became of one series' failure in one run."""

    series: int
    run: RecordedRun
    revision: Revision
    checks: FailedChecks
    is_new: bool  # whether the revisions before did not fail in this way
    last_passed: Revision | None
    first_failed: Revision
    passed_again: Revision | None
    other_pass: Revision | None  # a pass that does not clear it: with other cases, or at the same revision
    accepted: bool

    @property
    def stands(self) -> bool:
        return not (self.passed_again or self.accepted)

    def __str__(self) -> str:
        sentences = [f"Last passed at {self.last_passed.commit}."] if self.last_passed else []
        sentences.append(f"First failed at {self.first_failed.commit} on {self.first_failed.runs[0].time}.")
        return " ".join([*sentences, self.ending]).strip()

    @property
    def ending(self) -> str:
        if self.passed_again:
            return f"Passed again at {self.passed_again.commit}."
        if self.accepted:
            return "It was accepted, and its cases have not run again."
        if self.other_pass == self.revision:
            return "Another run of this commit passed, which does not clear it."
        if self.other_pass:
            header = self.run.header
            flags = f" --profile {header.profile}" * bool(header.profile)
            flags += f" --seed {header.seed}" * (header.seed is not None)
            again = f"The failing ones, those of {self.run.invocation}{printable(flags)}, have not run again."
            return f"Other cases passed at {self.other_pass.commit}. {again}"
        return ""


class Failures:
    """The courses of the failures on one timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._conditions = timeline.codes(lambda run: (run.conditions, run.header.generator))
        self._seeds = timeline.codes(lambda run: run.header.seed)
        self._efforts = np.array([run.effort for run in timeline.history.runs], int)
        self._passes: dict[tuple[int, int], np.ndarray] = {}
        self.rows = timeline.rows[timeline.rows["outcome"] == "failed"]

    def latest(self) -> list[Course]:
        """For each series and set of cases that has ever failed, its last failure. The oldest come first."""
        runs = self.rows["run"].to_numpy()
        drawn = self._timeline.history.series["drawn"].to_numpy()[self.rows["series"]]
        cases = self.rows[["series", "run"]].assign(
            conditions=self._conditions[runs], seed=self._seeds[runs] * drawn, effort=self._efforts[runs] * drawn
        )
        last = cases.drop_duplicates(["series", "conditions", "seed", "effort"], keep="last")
        return [self.course(series, run) for series, run in zip(last["series"], last["run"], strict=True)]

    def course(self, series: int, run_number: int) -> Course:
        timeline = self._timeline
        rows, run = timeline.rows_of(series), timeline.history.runs[run_number]
        ats, runs = rows["at"].to_numpy(), rows["run"].to_numpy()
        passed, failed = (rows["outcome"] == "passed").to_numpy(), (rows["outcome"] == "failed").to_numpy()
        at, passes = timeline.at_of_run[run_number], self._passes_of(series, run_number)

        def revision(found: np.ndarray, which: int) -> Revision | None:
            return timeline.revisions[found[which]] if len(found) else None

        before = passes[passes < at]
        streak = failed & (ats > before.max(initial=-1)) & (ats <= at)
        alike = np.all(
            [trait[runs] == trait[run_number] for trait in (self._conditions, self._seeds, self._efforts)], 0
        )
        if (passed & (ats > ats[streak][0]) & (ats <= at)).any():  # other cases may have failed, and been mended since
            for index in np.flatnonzero(streak & ~alike):
                theirs = self._passes_of(series, runs[index])
                streak[index] = not ((theirs > ats[index]) & (theirs <= at)).any()
        previous = streak & (ats == ats[streak & (ats < at)].max(initial=-1))
        checks, earlier = (self._checks(series, runs[chosen]) for chosen in (failed & (ats == at), previous))
        revision_of_run = timeline.revisions[at]
        accepted = any(
            run.started <= moment_of(file.last_run) and revision_of_run.made <= moment_of(file.since)
            for file, _ in timeline.acceptances(series, FAILURE)
        )
        return Course(
            series,
            run,
            revision_of_run,
            checks,
            is_new=not (checks.every <= earlier.every and checks.unlisted <= earlier.unlisted),
            last_passed=revision(before, -1),
            first_failed=timeline.revisions[ats[streak][0]],
            passed_again=revision(passes[passes > at], 0),
            other_pass=revision(ats[passed & (ats >= at)], -1),
            accepted=accepted,
        )

    def _passes_of(self, series: int, run_number: int) -> np.ndarray:
        """The revisions at which a failing run's cases passed. A pass beside a failure of the same cases is luck."""
        if (series, run_number) not in self._passes:
            history, rows = self._timeline.history, self._timeline.rows_of(series)
            same = self._same_cases(rows, history.runs[run_number], series)
            passed, failed = (same & (rows["outcome"] == outcome).to_numpy() for outcome in ("passed", "failed"))
            ats, efforts = rows["at"].to_numpy(), self._efforts[rows["run"]] * history.series.at[series, "drawn"]
            least_failing = np.full(self._timeline.last + 1, np.inf)
            np.minimum.at(least_failing, ats[failed], efforts[failed])
            self._passes[series, run_number] = ats[passed & (efforts < least_failing[ats])]
        return self._passes[series, run_number]

    def _checks(self, series: int, runs: np.ndarray) -> FailedChecks:
        found = [self._timeline.history.runs[number].failed[series] for number in runs]
        return FailedChecks(*(frozenset().union(*(one[side] for one in found)) for side in (0, 1)))

    def _same_cases(self, rows: pd.DataFrame, failing: RecordedRun, series: int) -> np.ndarray:
        """Which of a series' results include the cases of the failing run."""
        runs, number = rows["run"].to_numpy(), failing.number
        same = self._conditions[runs] == self._conditions[number]
        if not self._timeline.history.series.at[series, "drawn"]:
            return same
        cases, unsupported = rows["cases"].to_numpy(), rows["unsupported"].to_numpy()
        own = (runs == number).argmax()
        redrawn = (self._seeds[runs] == self._seeds[number]) & (self._efforts[runs] >= failing.effort)
        redrawn &= ~(cases < _AS_MANY_CASES * cases[own])
        if not failing.gaps:  # else it did not reach all that the subject refuses
            redrawn &= ~(unsupported > unsupported[own]) | (self._efforts[runs] > failing.effort)
        saved = (rows["saved_cases"].to_numpy() > 0) & (failing.header.profile == "nightly")
        return same & (redrawn | saved)
