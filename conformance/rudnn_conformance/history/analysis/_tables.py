"""A history as runs and pandas tables."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from rudnn_conformance.history._codec import HistoryError, read_run
from rudnn_conformance.history._record import Run, Series
from rudnn_conformance.history._text import printable
from rudnn_conformance.history.analysis._accepted import AcceptanceFile
from rudnn_conformance.history.analysis._parts import (
    OUTCOMES,
    PEER_COLUMNS,
    RESULT_COLUMNS,
    FailedChecks,
    Part,
    PartReader,
    machine_of,
)

_Made = TypeVar("_Made")
_PROFILES = ("quick", "ci", "nightly")
_MOST_REMEMBERED = 24


@dataclass(frozen=True)
class Unusable:
    """A file that was skipped."""

    path: Path
    why: str
    started: datetime | None = None  # if it may have been a run's record
    commit: str = ""


@dataclass(frozen=True, eq=False)
class RecordedRun:
    """A run in a history, with its shards brought together."""

    number: int  # its place in the history, by the clock
    run_id: str
    parts: tuple[Part, ...]

    @property
    def header(self) -> Run:
        return self.parts[0].header

    @cached_property
    def hardware(self) -> str:
        return printable(" + ".join(sorted({machine_of(part.header) for part in self.parts})))

    @cached_property
    def kind(self) -> tuple[object, ...]:
        """Runs of one kind are due to have the same series."""
        command = self.header.command
        words = tuple(word for word in self.header.selection if command != "faults" or not word.startswith("--"))
        return command, words, self.header.profile, self.hardware

    @cached_property
    def conditions(self) -> tuple[str, ...]:
        """The arguments that change a series' cases or its bounds. The others only choose among series."""
        words = self.header.selection if self.header.command == "check" else ()
        return tuple(word for word in words if re.match(r"--inputs |--precision |\w+=", word))

    @property
    def effort(self) -> int:
        """The rank of its profile."""
        return _PROFILES.index(self.header.profile) if self.header.profile in _PROFILES else 0

    @property
    def started(self) -> datetime:
        return self.parts[0].started

    @cached_property
    def failed(self) -> dict[int, FailedChecks]:
        return {number: checks for part in self.parts for number, checks in part.failed.items()}

    @cached_property
    def gaps(self) -> str:
        """What is missing from it, or nothing if it is complete."""
        count = self.header.shard[1]
        missing = sorted(set(range(1, count + 1)) - {part.header.shard[0] for part in self.parts})
        gaps = [f"shard {', '.join(map(str, missing))} of {count} not run"] if missing else []
        if not all(part.header.finished for part in self.parts):
            gaps.append("not finished")
        return "; ".join(gaps)

    @cached_property
    def commit(self) -> str:
        """The short commit, starred if the working tree had changes."""
        return printable(self.header.commit[:8] + "*" * self.header.dirty) or "no commit"

    @cached_property
    def commit_subject(self) -> str:
        return printable(self.header.commit_subject[:300])

    @cached_property
    def time(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M}"

    @cached_property
    def invocation(self) -> str:
        """The command, with the arguments that chose what it ran."""
        return printable(" ".join((self.header.command, *self.header.selection)))

    @cached_property
    def label(self) -> str:
        return " · ".join(filter(None, (self.time, self.commit, self.invocation, self.hardware, f"run {self.run_id}")))


class History:
    """Runs, and three tables that refer to runs and series by number.

    `series` has a row per series, `results` one per run and series, and `peers` one per run, series and peer.
    """

    def __init__(
        self, runs: list[RecordedRun], reader: PartReader, unusable: list[Unusable], accepted: list[AcceptanceFile]
    ) -> None:
        self.runs = runs
        self.unusable = unusable
        self.accepted = accepted
        self.partial = False  # whether older files are still to be read
        self._reader = reader
        self._remembered: dict[Hashable, Any] = {}
        self.series = reader.series_table()
        names = self.series.groupby(["name", "evidence"]).ngroup().to_numpy()
        self.results = _table([_merged(run, names) for run in runs], RESULT_COLUMNS)
        self.results["outcome"] = pd.Categorical.from_codes(self.results["outcome"].astype(int), pd.Index(OUTCOMES))
        self.peers = _table([np.concatenate([part.peers for part in run.parts]) for run in runs], PEER_COLUMNS)
        peers = pd.Categorical([printable(name) for name in reader.peer_numbers])
        self.peers["peer"] = peers.take(self.peers["peer"].to_numpy(int))

    def results_of(self, run: RecordedRun) -> pd.DataFrame:
        """One run's results by series number, with the series' names."""
        return self.results_in([run]).set_index("series").join(self.series)

    @property
    def warnings(self) -> list[str]:
        return sorted(file.why for file in self.unusable)

    def remember(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gives, kept for the keys that were asked for last."""
        made = self._remembered.pop(key, None)
        self._remembered[key] = made = make() if made is None else made
        for old in list(self._remembered)[:-_MOST_REMEMBERED]:
            self._remembered.pop(old, None)
        return made

    def results_in(self, runs: Sequence[RecordedRun], series: Collection[int] | None = None) -> pd.DataFrame:
        """The rows of `results` that belong to these runs and series, in the order of the runs."""
        return _rows_of(self.results, runs, series)

    def peers_in(self, runs: Sequence[RecordedRun], series: Collection[int]) -> pd.DataFrame:
        return _rows_of(self.peers, runs, series)

    def details(self, run: RecordedRun) -> dict[int, Series]:
        """One run's series in full, by number. Failures, notes and the like are read only when asked for."""
        found: list[tuple[int | None, Series]] = []
        for part in run.parts:
            try:
                found += [(self._reader.number_of(part.header, item), item) for item in _series_in(part)]
            except HistoryError as error:
                if (
                    file := Unusable(part.path, printable(str(error)), part.started, part.header.commit)
                ) not in self.unusable:
                    self.unusable.append(file)
        found.sort(key=lambda pair: OUTCOMES.index(pair[1].outcome))
        return {number: item for number, item in found if number is not None}


@lru_cache(maxsize=16)
def _series_in(part: Part) -> tuple[Series, ...]:
    return read_run(part.path).series


def _rows_of(table: pd.DataFrame, runs: Sequence[RecordedRun], series: Collection[int] | None) -> pd.DataFrame:
    numbers = np.array([run.number for run in runs], int)
    starts, stops = (table["run"].to_numpy().searchsorted(edge) for edge in (numbers, numbers + 1))
    sizes = stops - starts
    rows = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    if series is not None:
        rows = rows[np.isin(table["series"].to_numpy()[rows], np.array(list(series), int), kind="table")]
    return table.iloc[rows]


def _merged(run: RecordedRun, names: np.ndarray) -> np.ndarray:
    """A run's results, one to a name. Shards list one another's series as not run, each on its own hardware."""
    rows = np.concatenate([part.results for part in run.parts])
    name, outcome = names[rows[:, 0].astype(int)], rows[:, 1]
    most_telling_first = np.argsort(-outcome, kind="stable")
    _, first = np.unique(name[most_telling_first], return_index=True)
    return rows[np.sort(most_telling_first[first])]


def _table(blocks: list[np.ndarray], columns: tuple[str, ...]) -> pd.DataFrame:
    table = pd.DataFrame(np.concatenate([np.empty((0, len(columns))), *blocks]), columns=list(columns), copy=False)
    table["series"] = table["series"].astype(int)
    table["run"] = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    return table
