"""A history as runs and pandas tables."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd

from rudnn_conformance.history._codec import HistoryError, read_run
from rudnn_conformance.history._record import Run, Series
from rudnn_conformance.history._text import printable
from rudnn_conformance.history.analysis._parts import OUTCOMES, PEER_COLUMNS, RESULT_COLUMNS, Part, PartReader


@dataclass(frozen=True, eq=False)
class RecordedRun:
    """A run in a history, with its shards brought together."""

    number: int  # its place in the history, oldest first
    run_id: str
    parts: tuple[Part, ...]

    @property
    def header(self) -> Run:
        return self.parts[0].header

    @cached_property
    def hardware(self) -> str:
        """What its results belong to. A compiled kernel is the same whichever machine compiled it."""
        names = sorted({part.header.hardware for part in self.parts})
        return "" if self.header.command == "compile" else printable(" + ".join(names))

    @cached_property
    def kind(self) -> dict[str, object]:
        """What two runs must share to be compared."""
        shared = {name: getattr(self.header, name) for name in ("command", "selection", "profile", "generator")}
        return {**shared, "hardware": self.hardware}

    def differences_from(self, other: "RecordedRun") -> str:
        pairs = ((name, mine, other.kind[name]) for name, mine in self.kind.items())
        return "; ".join(f"{name} {mine!r} against {theirs!r}" for name, mine, theirs in pairs if mine != theirs)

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
        return printable(self.header.commit_subject)

    @cached_property
    def time(self) -> str:
        return f"{self.parts[0].started:%Y-%m-%d %H:%M}"

    @cached_property
    def invocation(self) -> str:
        """The command, with the arguments that chose what it ran."""
        return printable(" ".join((self.header.command, *self.header.selection)))

    @cached_property
    def label(self) -> str:
        return " · ".join(filter(None, (self.invocation, self.commit, self.time, self.hardware, f"run {self.run_id}")))


class History:
    """Runs, and three tables that refer to runs and series by number.

    `series` has a row per series, `results` one per run and series, and `peers` one per run, series and peer.
    """

    def __init__(self, runs: list[RecordedRun], reader: PartReader, warnings: list[str]) -> None:
        self.runs = runs
        self.warnings = warnings
        self.partial = False  # whether older files are still to be read
        self._reader = reader
        self._series_with: dict[str, np.ndarray] = {}
        self.series = reader.series_table()
        names = self.series.groupby(["name", "evidence"]).ngroup().to_numpy()
        self.results = _table([_merged(run, names) for run in runs], RESULT_COLUMNS)
        self.results["outcome"] = pd.Categorical.from_codes(self.results["outcome"].astype(int), pd.Index(OUTCOMES))
        self.peers = _table([np.concatenate([part.peers for part in run.parts]) for run in runs], PEER_COLUMNS)
        peers = pd.Categorical([printable(name) for name in reader.peer_numbers])
        self.peers["peer"] = peers.take(self.peers["peer"].to_numpy(int))

    def results_of(self, run: RecordedRun) -> pd.DataFrame:
        """One run's results by series number, with the series' names."""
        return self.results[self.results["run"] == run.number].set_index("series").join(self.series)

    def count_failed(self, run: RecordedRun) -> int:
        return int((self.results_of(run)["outcome"] == "failed").sum())

    def results_in(self, runs: Sequence[RecordedRun], series: Collection[int]) -> pd.DataFrame:
        """The rows of `results` that belong to these runs and series."""
        return _rows_of(self.results, runs, series)

    def peers_in(self, runs: Sequence[RecordedRun], series: Collection[int]) -> pd.DataFrame:
        return _rows_of(self.peers, runs, series)

    def series_with(self, figure: str) -> np.ndarray:
        """The numbers of the series that have ever had this figure."""
        if figure not in self._series_with:
            self._series_with[figure] = self.results["series"][self.results[figure].notna()].unique()
        return self._series_with[figure]

    def like(self, run: RecordedRun) -> list[RecordedRun]:
        """The runs that may be compared with this one, itself among them."""
        return [other for other in self.runs if other.kind == run.kind]

    def details(self, run: RecordedRun) -> dict[int, Series]:
        """One run's series in full, by number. Failures, notes and the like are read only when asked for."""
        found: list[tuple[int | None, Series]] = []
        for part in run.parts:
            try:
                found += [(self._reader.number_of(part.header, item), item) for item in _series_in(part)]
            except HistoryError as error:
                if (warning := printable(str(error))) not in self.warnings:
                    self.warnings.append(warning)
        found.sort(key=lambda pair: OUTCOMES.index(pair[1].outcome))
        return {number: item for number, item in found if number is not None}


@lru_cache(maxsize=16)
def _series_in(part: Part) -> tuple[Series, ...]:
    return read_run(part.path).series


def _rows_of(table: pd.DataFrame, runs: Sequence[RecordedRun], series: Collection[int]) -> pd.DataFrame:
    numbers = [run.number for run in runs]
    start, stop = table["run"].searchsorted([min(numbers, default=0), max(numbers, default=-1) + 1])
    span = table.iloc[start:stop]
    span = span[np.isin(span["series"], list(series))]
    return span[np.isin(span["run"], numbers)]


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
