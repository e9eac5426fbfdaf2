"""A line of revisions with their results, and the changes that can be found along it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
import pandas as pd

from rudnn_conformance.history.analysis._accepted import AcceptanceFile, Accepted
from rudnn_conformance.history.analysis._parts import moment_of
from rudnn_conformance.history.analysis._revisions import Revision
from rudnn_conformance.history.analysis._tables import History, RecordedRun

REGRESSIONS = ("new failure", "still failing", "vanished", "fewer cases", "less accurate", "slower", "new spills")
IMPROVEMENTS = ("fixed", "more accurate", "faster", "fewer spills")

TIME_TO_MERGE = timedelta(days=30)  # an accepted commit may reach the trunk later, under another hash
_ACCEPTED_LEEWAY = 1.1


@dataclass(frozen=True)
class Change:
    """One way in which a series differs, which came after one revision and by another."""

    kind: str  # one of REGRESSIONS or IMPROVEMENTS, or a word for a change that is neither
    series: int
    measure: str
    before: str
    after: str
    last_before: Revision | None
    first_after: Revision
    detail: str = ""
    name: str = ""  # if it stands for several series
    values: tuple[float, float] = (0.0, 0.0)  # before and after, where the measure is a number

    @property
    def commits(self) -> str:
        return f"{self.last_before.commit}..{self.first_after.commit}" if self.last_before else self.first_after.commit


@dataclass(frozen=True)
class Findings:
    """What a timeline shows of some figures."""

    standing: list[Change]  # regressions from the baseline, as of each series' newest result
    steps: list[Change]  # every step along the way
    notes: list[str]  # our own words, never a record's


class Timeline:
    """The last revision is the head. `rows` holds the results of all, and its column `at` is the revision's index.

    With `against_base`, the revision before the head was named as its base, so the head is not blamed for its steps.
    """

    def __init__(self, history: History, revisions: Sequence[Revision], *, against_base: bool = False) -> None:
        self.history, self.revisions, self.against_base = history, list(revisions), against_base
        self.runs = [run for revision in revisions for run in revision.runs]
        self.last = len(revisions) - 1
        self.kin = history.series["kin"].to_numpy()
        self.at_of_run = np.full(len(history.runs), -1)
        for at, revision in enumerate(revisions):
            self.at_of_run[[run.number for run in revision.runs]] = at
        rows = history.results_in(self.runs).reset_index(drop=True)
        self.rows = rows.assign(at=self.at_of_run[rows["run"]])

    @property
    def head(self) -> Revision:
        return self.revisions[-1]

    def rows_of(self, series: int) -> pd.DataFrame:
        return self.rows.iloc[self._positions.get(series, [])]

    def codes(self, trait: Callable[[RecordedRun], Hashable]) -> np.ndarray:
        """By run number: a number that is the same for runs that are alike in this trait."""
        numbers: dict[Hashable, int] = {}
        return np.array([numbers.setdefault(trait(run), len(numbers)) for run in self.history.runs], int)

    def acceptances(self, series: int, measure: str) -> list[tuple[AcceptanceFile, Accepted]]:
        """Those made at the head or before it, so that a commit's verdict does not change with later ones."""
        return self._accepted.get((self.kin[series], measure), [])

    def accepted_from(self, series: int, measure: str, ats: np.ndarray, values: np.ndarray) -> int:
        """The index into one series' values at which its baseline starts afresh, or 0.

        That is the accepted commit. If it was squashed or rebased, it is the first later one with the accepted figure.
        """
        start = 0
        for file, entry in self.acceptances(series, measure):
            since = moment_of(file.since)
            low, high = sorted((entry.before, entry.after))
            near = (abs(values - entry.after) <= abs(values - entry.before)) & (values <= high * _ACCEPTED_LEEWAY)
            near &= values >= low / _ACCEPTED_LEEWAY
            revisions = [self.revisions[at] for at in ats]
            exact = [index for index, one in enumerate(revisions) if file.commit and one.clean_commit == file.commit]
            merged = (index for index, one in enumerate(revisions) if since <= one.made <= since + TIME_TO_MERGE)
            later = [index for index in merged if near[index]]
            # A series that did not run at the accepted commit was judged by its last value before that.
            stale = [index for index, one in enumerate(revisions) if one.made < since][-1:]
            start = max(start, (exact or [index for index in stale if near[index]] or later or [0])[0])
        return start

    @cached_property
    def _positions(self) -> dict[Hashable, np.ndarray]:
        return dict(self.rows.groupby("series").indices)

    @cached_property
    def _accepted(self) -> dict[tuple[int, str], list[tuple[AcceptanceFile, Accepted]]]:
        names = self.history.series[["command", "name", "evidence", "hardware"]].itertuples(index=False, name=None)
        numbers = dict(zip(names, self.kin, strict=True))
        found = defaultdict(list)
        for file in (file for file in self.history.accepted if moment_of(file.since) <= self.head.made):
            for entry in file.accepted:
                if (number := numbers.get((entry.command, entry.series, entry.evidence, entry.hardware))) is not None:
                    found[number, entry.measure].append((file, entry))
        return found
