"""The verdict on one revision, from the state that its timeline is in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from rudnn_conformance.history._text import counted
from rudnn_conformance.history.analysis._failures import FAILURE, Course
from rudnn_conformance.history.analysis._revisions import Revision
from rudnn_conformance.history.analysis._state import RAN, State, state_of
from rudnn_conformance.history.analysis._tables import History, RecordedRun
from rudnn_conformance.history.analysis._timeline import IMPROVEMENTS, REGRESSIONS, Change, Timeline

Mood = Literal["regressed", "incomplete", "failing", "unjudged", "well"]
Expected = Literal["nothing", "commands", "everything"]  # of what the base ran

_OCCASIONAL = ("faults", "tune")  # commands that nobody runs at every commit
_NIGHTLY = 2


@dataclass(frozen=True)
class Comparison:
    state: State
    base: Revision | None  # the last earlier revision with any of the head's series
    regressions: list[Change]
    improvements: list[Change]
    failures: list[Course]  # all that stand, whether or not they are the head's doing
    gaps: str  # what the head's runs did not get to
    notes: list[str]  # our own words, never a record's

    @property
    def head(self) -> Revision:
        return self.state.timeline.head

    @property
    def changes(self) -> list[Change]:
        """As a report lists them."""
        return self.state.condensed([*self.regressions, *self.improvements])

    @property
    def other_failures(self) -> list[Change]:
        """Those that stand, and are not among the regressions."""
        return [one for one in self.state.regressions if one.measure == FAILURE and one not in self.regressions]

    @property
    def mood(self) -> Mood:
        """Only "well" may be shown in green."""
        if self.regressions or self.gaps:
            return "regressed" if self.regressions else "incomplete"
        return "failing" if self.failures else "well" if self.base else "unjudged"

    @property
    def verdict(self) -> str:
        if self.regressions:
            return counted(len(self.state.condensed(self.regressions)), "regression")
        if self.gaps:
            return f"Incomplete: {self.gaps}"
        count = len(self.failures)
        standing = f", but {counted(count, 'series')} still fail{'s' * (count == 1)}" if count else ""
        return ("No regression" if self.base else "Nothing to compare with") + standing


def compare_with_history(history: History, head: Revision, expected: Expected = "commands") -> Comparison:
    """Whatever stands at `head` on its branch counts, whichever commit began it."""
    return compare_state(state_of(history, head), expected)


def compare_with_base(
    history: History, earlier: Sequence[Revision], head: Revision, expected: Expected = "everything"
) -> Comparison:
    """`earlier` ends in the base. The head is not blamed for the failures and the steps that the base has too."""
    key = (tuple(earlier), head)
    state = history.remember(key, lambda: State(Timeline(history, [*earlier, head], against_base=True)))
    comparison = compare_state(state, expected)
    if not earlier:
        return comparison
    own = state_of(history, head)
    since = [course for course in own.failures if _is_since_base(course, comparison, expected)]
    return replace(
        comparison,
        regressions=[*map(own.change_of, since), *comparison.regressions],
        failures=[*since, *(one for one in comparison.failures if all(one.series != new.series for new in since))],
    )


def _is_since_base(course: Course, comparison: Comparison, expected: Expected) -> bool:
    """Whether a failure that stands on the head's own line arose between the base and the head, and counts."""
    timeline = comparison.state.timeline
    if not course.checks.unlisted or any(course.revision.place == one.place for one in timeline.revisions):
        return False
    if any(
        one.series == course.series and course.checks.unlisted <= one.checks.unlisted for one in comparison.failures
    ):
        return False
    in_head = (timeline.rows_of(course.series)["at"] == timeline.last).any()
    return bool(in_head) or (expected != "nothing" and course.run.header.command not in _OCCASIONAL)


def compare_state(state: State, expected: Expected) -> Comparison:
    timeline = state.timeline
    rows, head = timeline.rows, timeline.head
    now = rows[rows["at"] == timeline.last].join(state.history.series, on="series")
    ran = now[now["outcome"].isin(RAN)]
    earlier = rows[(rows["at"] < timeline.last) & np.isin(timeline.kin, now["kin"])[rows["series"]]]
    shared = earlier["at"][earlier["outcome"].isin(RAN)]
    base = timeline.revisions[shared.max()] if len(shared) else None

    standing = [change for change in state.regressions if _counts(state, change, set(now["series"]), expected)]
    reported = {change.series for change in standing if change.kind == "vanished"}
    unreached = _unreached(now)
    missing = [change for change in _missing(state, now, unreached, expected) if change.series not in reported]
    regressions = sorted([*standing, *missing], key=lambda change: REGRESSIONS.index(change.kind))

    failing = {course.series for course in state.failures}
    fixed = {one.series: one for one in state.last_failures if one.passed_again == head and one.series not in failing}
    better = [Change("fixed", one.series, FAILURE, "failed", "passed", one.revision, head) for one in fixed.values()]
    steps = (step for step in reversed(state.steps) if step.first_after == head and step.kind in IMPROVEMENTS)
    better += {(step.series, step.kind): step for step in steps}.values()

    notes = list(state.notes)
    if base and (added := (~ran["kin"].drop_duplicates().isin(timeline.kin[earlier["series"]])).sum()):
        notes.append(f"{counted(int(added), 'series')} appeared.")
    if missing and not unreached:
        notes.append("If these runs are meant to be only a part of the base's, add --partial.")
    whole = {run.kind for run in head.runs if not run.gaps}
    cut = [run for run in head.runs if run.gaps and run.kind not in whole]
    # A run that lists its series beforehand is made good by others that reached them.
    unmended = (
        run for run in cut if run.number in unreached.values() or "not_run" not in set(_outcomes(now, run.number))
    )
    gaps = "; ".join(dict.fromkeys(f"{run.header.command} {run.gaps}" for run in unmended))
    if not gaps and unreached and ran.empty:
        gaps = "nothing ran"
    return Comparison(state, base, regressions, better, state.failures, gaps, notes)


def _outcomes(now: pd.DataFrame, run: int) -> pd.Series:
    return now["outcome"][now["run"] == run]


def _counts(state: State, change: Change, in_head: set[int], expected: Expected) -> bool:
    """Whether the head answers for a regression that stands."""
    timeline = state.timeline
    began_here = change.first_after == timeline.head
    if change.series not in in_head and not began_here:
        is_study = state.history.series.at[change.series, "command"] in _OCCASIONAL
        if timeline.against_base or expected == "nothing" or is_study:
            return False
    if change.measure != FAILURE:
        return began_here or change.kind != "vanished" or not timeline.against_base
    course = next(course for course in state.failures if course.series == change.series)
    if not course.checks.unlisted:  # known failures count only where they begin, so that a gate can start with some
        return change.kind == "new failure" and change.before != "none"
    return change.kind == "new failure" or not timeline.against_base


def _unreached(now: pd.DataFrame) -> dict[int, int]:
    """The series that no run of the head got to, each with a run that was due to."""
    left = now[~now["kin"].isin(now["kin"][now["outcome"] != "not_run"])]
    return dict(zip(left["series"], left["run"], strict=True))


def _runs_before(timeline: Timeline) -> Iterator[RecordedRun]:
    """Those of the base, or else of the commit before and of the head's earlier rounds on uncommitted changes."""
    for revision in reversed(timeline.revisions[:-1]):
        if any(run.header.command not in _OCCASIONAL for run in revision.runs):
            yield from revision.runs
            if timeline.against_base or revision.commit != timeline.head.commit:
                return


def _missing(state: State, now: pd.DataFrame, unreached: dict[int, int], expected: Expected) -> Iterator[Change]:
    timeline, history = state.timeline, state.history
    for series, run in unreached.items():
        yield from state.vanishing(series, "not run", timeline.head, history.runs[run])
    if expected == "nothing":
        return
    commands, effort = (
        {run.header.command for run in timeline.head.runs},
        max(run.effort for run in timeline.head.runs),
    )
    if commands <= set(_OCCASIONAL):
        return
    due = [
        run
        for run in _runs_before(timeline)
        if run.header.command not in _OCCASIONAL
        and (run.effort < _NIGHTLY or effort == _NIGHTLY)
        and (run.header.command not in commands or expected == "everything")
    ]
    before = history.results_in(due).join(history.series, on="series")
    before = before[(before["outcome"] != "unsupported") & ~before["kin"].isin(now["kin"])]
    follows_seed = before["drawn"] & (before["case"] != "")
    for series in before["series"][~follows_seed].unique():
        yield from state.vanishing(int(series), "absent", timeline.head)
