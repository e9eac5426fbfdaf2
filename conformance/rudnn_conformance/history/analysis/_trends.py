"""Figures over many runs, and the steps in them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rudnn_conformance.history.analysis._statistics import find_steps, rough_noise
from rudnn_conformance.history.analysis._tables import History, RecordedRun


@dataclass(frozen=True)
class Step:
    """A lasting change in one series, which came after one run and by the next."""

    series: str  # its name
    measure: str
    last_before: RecordedRun
    first_after: RecordedRun
    factor: float  # above 1 is worse

    @property
    def commits(self) -> str:
        return f"{self.last_before.commit}..{self.first_after.commit}"


def log_matrix(rows: pd.DataFrame, column: str, runs: Sequence[RecordedRun], series: Collection[int]) -> pd.DataFrame:
    """Logarithms of one figure, by run and series. A figure that is not positive and finite counts as missing."""
    run_index, series_index = pd.Index([run.number for run in runs]), pd.Index(list(series))
    rows = rows[["run", "series", column]][(rows[column] > 0) & np.isfinite(rows[column])]
    matrix = np.full((len(run_index), len(series_index)), np.nan)
    matrix[run_index.get_indexer(rows["run"]), series_index.get_indexer(rows["series"])] = np.log(rows[column])
    return pd.DataFrame(matrix, index=run_index, columns=series_index)


def judged_times(
    history: History, runs: Sequence[RecordedRun], series: Collection[int]
) -> tuple[pd.DataFrame, dict[int, str]]:
    """The logarithm of what speed is judged by, and the peer that each series is held against.

    That is the time over a peer's in the same run, which cancels a hot or busy GPU, or else the time itself.
    """
    times = log_matrix(history.results_in(runs, series), "median", runs, series)
    peers = history.peers_in(runs, series)
    peers = peers[peers["median"] > 0]
    # Of the last run's peers, the one that was there most often, and then the fastest.
    record = peers.groupby(["series", "peer"], observed=True).agg(runs=("run", "size"), time=("median", "mean"))
    in_last_run = pd.MultiIndex.from_frame(peers.loc[peers["run"] == runs[-1].number, ["series", "peer"]])
    record = record[record.index.isin(in_last_run) & (record["runs"] > 1)]
    best = record.sort_values(["runs", "time"], ascending=[False, True]).reset_index().drop_duplicates("series")
    chosen = peers[["run", "series", "peer", "median"]].merge(best[["series", "peer"]])
    held = best["series"].to_numpy()
    divisors = log_matrix(chosen, "median", runs, series)
    divisors.loc[:, ~divisors.columns.isin(held)] = 0.0
    return times - divisors, dict(zip(held.tolist(), best["peer"], strict=True))


def speed_steps(history: History, runs: Sequence[RecordedRun], series: Collection[int]) -> list[Step]:
    times, peers = judged_times(history, runs, series)
    measures = {number: f"time against {peers[number]}" if number in peers else "time" for number in series}
    return _steps(history, times, measures)


def accuracy_steps(history: History, runs: Sequence[RecordedRun], series: Collection[int]) -> list[Step]:
    errors = log_matrix(history.results_in(runs, series), "rms", runs, series)
    return _steps(history, errors, dict.fromkeys(series, "RMS error"))


def change_points(history: History, head: RecordedRun, span: int | None = None) -> list[Step]:
    """Steps in GPU speed and in accuracy, newest first, over the runs of one kind up to `head`, or the last `span`."""
    runs = [run for run in history.like(head) if run.number <= head.number][-span if span else 0 :]
    last = history.results_of(head)
    timed = last.index[last["median"].notna() & (last["evidence"] == "gpu")]
    steps = speed_steps(history, runs, timed) + accuracy_steps(history, runs, last.index[last["rms"].notna()])
    return sorted(steps, key=lambda step: (-step.first_after.number, -step.factor))


def steps_table(steps: list[Step]) -> pd.DataFrame:
    columns = ["series", "measure", "change", "between commits", "first seen", "commit subject"]
    rows = []
    for step in steps:
        change = f"{step.factor:.2f}× ({'worse' if step.factor > 1 else 'better'})"
        run = step.first_after
        rows.append((step.series, step.measure, change, step.commits, run.time, run.commit_subject))
    return pd.DataFrame(rows, columns=columns)


def _steps(history: History, logs: pd.DataFrame, measures: dict[int, str]) -> list[Step]:
    steps = []
    matrix = logs.to_numpy()
    for series, column, noise in zip(map(int, logs.columns), matrix.T, rough_noise(matrix), strict=True):
        present = np.isfinite(column)
        values, numbers = column[present], logs.index.to_numpy()[present]
        if len(values) < 4 or not (positions := find_steps(values, noise)):
            continue
        levels = [np.median(stretch) for stretch in np.split(values, positions)]
        for position, change in zip(positions, np.diff(levels), strict=True):
            before, after = history.runs[numbers[position - 1]], history.runs[numbers[position]]
            name = history.series.at[series, "name"]
            steps.append(Step(name, measures[series], before, after, float(np.exp(change))))
    return steps
