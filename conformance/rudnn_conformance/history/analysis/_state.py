"""The current state of every series on a timeline. `rudnn compare` and every page of the dashboard read it here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from rudnn_conformance.history._text import counted, printable
from rudnn_conformance.history.analysis._failures import FAILURE, Course, Failures
from rudnn_conformance.history.analysis._figures import figure_findings
from rudnn_conformance.history.analysis._parts import OUTCOMES, SeriesIdentity, moment_of
from rudnn_conformance.history.analysis._revisions import Revision, revisions_of
from rudnn_conformance.history.analysis._speed import speed_findings
from rudnn_conformance.history.analysis._tables import History, RecordedRun
from rudnn_conformance.history.analysis._timeline import REGRESSIONS, TIME_TO_MERGE, Change, Findings, Timeline

PRESENCE, SUPPORT = "presence", "support"  # as measures
RAN = ("passed", "failed")


class State:
    """Each part is worked out when it is first asked for."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.history = timeline, timeline.history

    @cached_property
    def courses(self) -> Failures:
        return Failures(self.timeline)

    @cached_property
    def last_failures(self) -> list[Course]:
        return self.courses.latest()

    @cached_property
    def failures(self) -> list[Course]:
        """One for each series with a failure that stands, the newest first."""
        standing = sorted((one for one in self.last_failures if one.stands), key=lambda one: bool(one.checks.unlisted))
        by_series = {course.series: course for course in standing}
        return sorted(by_series.values(), key=lambda course: -self.timeline.at_of_run[course.run.number])

    @cached_property
    def results(self) -> pd.DataFrame:
        """By series: its failure if one stands, else its newest result. Series that are no longer run are left out.

        `cut_short` says that a later run was due to have it, and did not get that far.
        """
        rows = self.timeline.rows
        positions = newest_rows(rows[rows["outcome"] == "not_run"])
        positions |= newest_rows(rows[rows["outcome"].isin(["passed", "unsupported"])])
        positions = {series: position for series, position in positions.items() if series not in self._gone}
        for course in self.failures:
            of_series = self.timeline.rows_of(course.series)
            positions[course.series] = of_series.index[of_series["run"] == course.run.number][0]
        table = rows.loc[[positions[series] for series in sorted(positions)]].set_index("series")
        planned = self._planned.reindex(table.index)
        table["cut_short"] = (planned["outcome"] == "not_run") & (planned["at"] > table["at"])
        return table.join(self.history.series)

    @cached_property
    def regressions(self) -> list[Change]:
        """Everything that is worse than its baseline, failures first."""
        # One row is enough for a series whose errors have both grown.
        figures = list({(change.series, change.kind): change for change in reversed(self.standing_figures)}.values())[
            ::-1
        ]
        changes = [*map(self.change_of, self.failures), *self._vanished(), *figures]
        return sorted(changes, key=lambda change: REGRESSIONS.index(change.kind))

    @cached_property
    def standing_figures(self) -> list[Change]:
        return [change for found in self._findings for change in found.standing if change.series not in self._gone]

    @cached_property
    def steps(self) -> list[Change]:
        """Every lasting change in a figure, the newest first."""
        places = {revision: at for at, revision in enumerate(self.timeline.revisions)}
        steps = [step for found in self._findings for step in found.steps]
        return sorted(steps, key=lambda step: -places[step.first_after])

    @property
    def notes(self) -> list[str]:
        return [note for found in self._findings for note in found.notes]

    def table_of(self, changes: Sequence[Change]) -> pd.DataFrame:
        series = self.history.series.loc[[change.series for change in changes]]
        return pd.DataFrame(
            {
                "change": [change.kind for change in changes],
                "series": [change.name or name for change, name in zip(changes, series["name"], strict=True)],
                "where": (series["command"] + " · " + series["evidence"] + _machines(series)).to_numpy(),
                **{name: [getattr(change, name) for change in changes] for name in ("before", "after", "commits")},
                "commit subject": [change.first_after.subject for change in changes],
                "detail": [change.detail for change in changes],
            }
        )

    def condensed(self, changes: Sequence[Change]) -> list[Change]:
        """With one change for all the vanished series of a command or suite that has none left."""
        series, result = self.history.series, list(changes)
        left = series.loc[self.last_ran.index.difference([one.series for one in changes if one.kind == "vanished"])]
        for columns, whole in (
            (["command", "hardware"], "command"),
            (["command", "hardware", "subject", "suite"], "suite"),
        ):
            groups: dict[tuple[str, ...], list[Change]] = {}
            for change in (one for one in result if one.kind == "vanished" and not one.name):
                groups.setdefault(tuple(series.at[change.series, name] for name in columns), []).append(change)
            remaining = set(left[columns].itertuples(index=False, name=None))
            for key, (first, *rest) in groups.items():
                if rest and key not in remaining:
                    command, hardware, *subject_and_suite = key
                    subject, suite = subject_and_suite or ("", command)
                    evidence = str(series.at[first.series, "evidence"])
                    name = SeriesIdentity(command, subject, suite, "", None, "", hardware, evidence).name
                    count = counted(1 + len(rest), "series")
                    result[result.index(first)] = replace(first, name=name, before=count, detail=f"the whole {whole}")
                    dropped = {one.series for one in rest}
                    result = [one for one in result if one.kind != "vanished" or one.series not in dropped]
        return result

    def _is_let_go(self, series: int, measure: str, last_ran: Revision) -> bool:
        """Whether it was accepted that the series no longer runs."""
        for file, _ in self.timeline.acceptances(series, measure):
            was_rewritten = file.commit and all(one.clean_commit != file.commit for one in self.timeline.revisions)
            if last_ran.made <= moment_of(file.since) + TIME_TO_MERGE * bool(was_rewritten):
                return True
        return False

    def vanishing(
        self, series: int, now: str, first_after: Revision, run: RecordedRun | None = None
    ) -> Iterator[Change]:
        """The change for a series that has stopped running, if it ever ran."""
        if (kin := self.timeline.kin[series]) in self._kin_last_ran.index:
            row = self.last_ran.loc[series] if series in self.last_ran.index else self._kin_last_ran.loc[kin]
            last, measure = self.timeline.revisions[row["at"]], SUPPORT if now == "unsupported" else PRESENCE
            if not self._is_let_go(series, measure, last):
                details = self.history.details(run) if run else {}
                reason = printable(details[series].reason) if series in details else ""
                yield Change("vanished", series, measure, str(row["outcome"]), now, last, first_after, reason)

    @cached_property
    def last_ran(self) -> pd.DataFrame:
        rows = self.timeline.rows
        return rows.loc[list(newest_rows(rows[rows["outcome"].isin(RAN)]).values())].set_index("series")

    @cached_property
    def _kin_last_ran(self) -> pd.DataFrame:
        rows = self.last_ran.sort_values("at")
        return rows.assign(kin=self.timeline.kin[rows.index]).drop_duplicates("kin", keep="last").set_index("kin")

    @cached_property
    def _planned(self) -> pd.DataFrame:
        """By series: the most telling result of the last revision that lists it."""
        rows = self.timeline.rows
        return rows.loc[list(newest_rows(rows).values())].set_index("series")

    @cached_property
    def _findings(self) -> list[Findings]:
        return [figure_findings(self.timeline), speed_findings(self.timeline)]

    @cached_property
    def _gone(self) -> dict[int, list[int]]:
        """The series that whole runs of their own kind have since done without, with those runs' revisions."""
        whole: dict[tuple[object, ...], set[int]] = {}
        for run in self.timeline.runs:
            if not run.gaps:
                whole.setdefault(run.kind, set()).add(int(self.timeline.at_of_run[run.number]))
        planned, rows = self._planned, self.timeline.rows
        listed = rows[rows["at"].to_numpy() == planned["at"].reindex(rows["series"]).to_numpy()]
        gone: dict[int, list[int]] = {}
        for number, group in listed.groupby("run")["series"]:
            run = self.history.runs[int(str(number))]
            if later := sorted(at for at in whole.get(run.kind, ()) if at > self.timeline.at_of_run[run.number]):
                gone |= dict.fromkeys(group, later)
        return gone

    def _vanished(self) -> Iterator[Change]:
        """An absent series is reported until its command runs at another commit, and then counts as retired."""
        series, revisions = self.history.series, self.timeline.revisions
        for number, later in self._gone.items():
            follows_seed = series.at[number, "drawn"] and series.at[number, "case"]
            was_due = self._planned.at[number, "outcome"] != "unsupported" and series.at[number, "command"] != "faults"
            if revisions[later[0]].commit == revisions[later[-1]].commit and was_due and not follows_seed:
                yield from self.vanishing(number, "absent", revisions[later[0]])
        refused = self._planned[self._planned["outcome"] == "unsupported"]
        ran_at = self._kin_last_ran["at"].reindex(self.timeline.kin[refused.index]).set_axis(refused.index)
        for number in refused.index[refused["at"] > ran_at].difference(list(self._gone)):
            rows = self.timeline.rows_of(number)
            first = rows[(rows["outcome"] == "unsupported") & (rows["at"] > ran_at[number])].iloc[0]
            yield from self.vanishing(number, "unsupported", revisions[first["at"]], self.history.runs[first["run"]])

    def change_of(self, course: Course) -> Change:
        details = self.history.details(course.run)
        failures = details[course.series].failures if course.series in details else ()
        unlisted = [failure for failure in failures if failure.check in course.checks.unlisted] or failures
        message = printable(unlisted[0].message.strip().partition("\n")[0][:200]) if unlisted else ""
        before = "passed" if course.last_passed else "none"
        change = Change(
            "still failing", course.series, FAILURE, before, "failed", course.last_passed, course.first_failed
        )
        if course.is_new and course.revision == self.timeline.head:
            change = replace(change, kind="new failure")
            if course.first_failed != course.revision:
                change = replace(change, before="failed otherwise", last_before=None, first_after=course.revision)
        return replace(change, detail=f"{message} {course.ending}".strip())


def state_of(history: History, head: Revision, branch: str | None = None) -> State:
    """The state as of `head`, along its own branch unless another is named."""
    revisions = revisions_of(history)
    branch = revisions.branch_of(head) if branch is None else branch
    return history.remember((head, branch), lambda: State(Timeline(history, revisions.line_to(head, branch))))


def newest_rows(rows: pd.DataFrame) -> dict[int, int]:
    """For each series, the label of its most telling row in its last revision."""
    if rows.empty:
        return {}
    series, size = rows["series"].to_numpy(), int(rows.index.max()) + 1
    ranks = rows["at"].to_numpy() * len(OUTCOMES) + rows["outcome"].cat.codes.to_numpy()
    best = np.full(series.max() + 1, -1)
    np.maximum.at(best, series, ranks * size + rows.index.to_numpy())
    return {int(number): int(best[number] % size) for number in np.flatnonzero(best >= 0)}


def _machines(series: pd.DataFrame) -> pd.Series:
    """The machine, except where a series' name has its target already."""
    return (" · " + series["hardware"]).mask(
        series["evidence"].isin(["compiled", "emulator"]) | (series["hardware"] == ""), ""
    )
