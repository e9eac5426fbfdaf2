"""GPU times along a timeline, with the peers as a control for the state of the machine."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rudnn_conformance.history._text import counted, duration
from rudnn_conformance.history.analysis._noise import medians, rough_noise
from rudnn_conformance.history.analysis._statistics import (
    COARSE_STEP,
    FULL_HISTORY,
    SMALLEST_STEP,
    find_steps,
    judge_last,
    moves_at,
)
from rudnn_conformance.history.analysis._timeline import Change, Findings, Timeline

TIME = "time"  # as a measure
PEER_TIME = "peer's time"

_SMALLEST = math.log1p(SMALLEST_STEP)
_ENOUGH_SERIES = 5  # for their median to be the machine's doing
_OWN_SHARE = 0.6  # of a step against the peers, that must show in our own time too


def speed_findings(timeline: Timeline) -> Findings:
    series, rows = timeline.history.series, timeline.rows
    timed = rows.loc[(rows["median"] > 0) & np.isfinite(rows["median"]), ["series", "run", "at", "median"]]
    on_gpu = (series["evidence"] == "gpu").to_numpy()[timed["series"]]
    found = Findings([], [], [])
    if (timed["at"][~on_gpu] == timeline.last).any():
        found.notes.append("Timings without a GPU say nothing about GPU speed, and are not judged.")
    timed = timed[on_gpu & (series["command"] != "tune").to_numpy()[timed["series"]]]  # tune times a plan's trials
    machines = pd.factorize(series["hardware"])[0][timed["series"]]
    few = 0
    for machine in np.unique(machines):
        few += _Machine(timeline, timed[machines == machine], found).judge(timed["series"].nunique())
    if few:
        found.notes.append(
            f"Fewer than {FULL_HISTORY} earlier commits for {counted(few, 'series')}, "
            f"so only steps over {COARSE_STEP:.0%} are flagged at once there."
        )
    return found


@dataclass(frozen=True)
class _Times:
    """One series' logarithms, a revision each."""

    series: int
    ats: np.ndarray
    own: np.ndarray
    judged: np.ndarray  # our own, less what the machine added


class _Machine:
    """The timed series of one GPU, as matrices by revision and series."""

    def __init__(self, timeline: Timeline, timed: pd.DataFrame, found: Findings) -> None:
        self._timeline, self._found = timeline, found
        columns, numbers = pd.factorize(timed["series"])
        self._numbers = numbers.to_numpy()
        logs = np.log(timed["median"].to_numpy())
        self._own = self._cells(timed["at"].to_numpy(), columns, logs, len(numbers))
        # What all our kernels did alike. Where the peers did the same, that was the machine.
        self._common = medians((self._own - medians(self._own)).T) * (len(numbers) >= _ENOUGH_SERIES)
        self._control = self._controls(timed["run"].to_numpy(), columns, logs)

    def judge(self, among: int) -> int:
        """Add regressions and steps to the findings. Returns how many of the head's series have a short history."""
        kept = np.isfinite(self._own).sum(axis=0) >= 2
        if not kept.any():
            return 0
        ats = np.argsort(np.isfinite(self._own[:, kept]), axis=0, kind="stable")  # each series' values, at the foot
        own, control = (np.take_along_axis(matrix[:, kept], ats, 0) for matrix in (self._own, self._control))
        judged, tops = own - control, np.isnan(own).sum(axis=0)
        times = [
            _Times(int(number), ats[top:, column], own[top:, column], judged[top:, column])
            for column, (number, top) in enumerate(zip(self._numbers[kept], tops, strict=True))
        ]
        starts = tops + [self._timeline.accepted_from(one.series, TIME, one.ats, np.exp(one.own)) for one in times]
        last = len(own) - 1
        verdict = judge_last(
            judged, np.minimum(starts, last - 1), excuse_steps=self._timeline.against_base, among=among
        )
        # Peers that get faster must not make us look slower. Only a machine that is faster for us too counts.
        peers_moved, all_moved = (
            matrix[-1] - medians(np.where(verdict.rows, matrix[:-1], np.nan)) for matrix in (control, self._common[ats])
        )
        own_excess = verdict.excess + peers_moved - np.minimum(np.maximum(peers_moved, all_moved), 0)
        slower = (
            verdict.slower & (own_excess > np.minimum(verdict.limit, _OWN_SHARE * verdict.excess)) & (starts < last)
        )
        for column, (one, noise) in enumerate(zip(times, rough_noise(judged), strict=True)):
            self._add_steps(one, noise, verdict.limit[column])
            if slower[column]:
                begin = int(verdict.rows[tops[column] :, column].argmax())
                figures = (values[column] for values in (verdict.baseline, verdict.excess, verdict.limit))
                self._found.standing.append(self._regression(one, begin, *figures))
        return int(((verdict.commits < FULL_HISTORY) & (ats[-1] == self._timeline.last)).sum())

    def _cells(self, ats: np.ndarray, columns: np.ndarray, values: np.ndarray, width: int) -> np.ndarray:
        """The reruns of a revision count as one, by their median."""
        cells = ats * width + columns
        matrix = np.full((self._timeline.last + 1) * width, np.nan)
        matrix[cells] = values
        if (repeated := np.bincount(cells, minlength=1)[cells] > 1).any():
            middles = pd.Series(values[repeated]).groupby(cells[repeated]).median()
            matrix[middles.index] = middles
        return matrix.reshape(self._timeline.last + 1, width)

    def _controls(self, runs: np.ndarray, columns: np.ndarray, logs: np.ndarray) -> np.ndarray:
        """What the machine added to each time: the median of what it added to the peers, or to other series' peers."""
        history, width = self._timeline.history, len(self._numbers)
        peers = history.peers_in(self._timeline.runs, self._numbers)
        peers = peers[(peers["median"] > 0) & np.isfinite(peers["median"])]
        peer_runs, peer_columns = peers["run"].to_numpy(), pd.Index(self._numbers).get_indexer(peers["series"])
        own_by_run = np.full((len(history.runs), width), np.nan)
        own_by_run[runs, columns] = logs
        leads = own_by_run[peer_runs, peer_columns] - np.log(peers["median"].to_numpy())
        names, timed = peers["peer"].cat.categories, np.isfinite(leads)
        pairs, keys = pd.factorize((peer_columns * len(names) + peers["peer"].cat.codes.to_numpy())[timed])
        matrix = self._cells(self._timeline.at_of_run[peer_runs[timed]], pairs, leads[timed], len(keys))

        by_column: dict[int, list[np.ndarray]] = {}
        for key, lead, noise in zip(keys, matrix.T, rough_noise(matrix), strict=True):
            column, peer = divmod(int(key), len(names))
            by_column.setdefault(column, []).append(self._peer_times(column, str(names[peer]), lead, noise))
        control = np.full(self._own.shape, np.nan)
        for column, each in by_column.items():
            control[:, column] = _in_common(each)
        others = medians(control.T)
        control[:, [column for column in range(width) if column not in by_column]] = others[:, None]
        return pd.DataFrame(control).ffill().bfill().fillna(0).to_numpy()

    def _peer_times(self, column: int, peer: str, lead: np.ndarray, noise: float) -> np.ndarray:
        """A peer's times without its own steps, which are reported as such."""
        ats, times = np.flatnonzero(np.isfinite(lead)), self._own[:, column] - lead
        positions, measured = find_steps(lead[ats], noise), times[ats]
        if not positions:
            return times
        moves = (moves_at(values[ats], positions) for values in (self._own[:, column], lead, self._common))
        for position, ours, apart, common in zip(positions, *moves, strict=True):
            theirs = ours - apart
            machine = max(_shared(ours, theirs), _shared(common, theirs), key=abs)
            move = -apart if abs(ours - machine) < _SMALLEST else theirs - machine
            if abs(move) >= _SMALLEST:
                times[ats[position] :] -= move
                kind, before = "peer slower" if move > 0 else "peer faster", measured[max(position - 3, 0) : position]
                old = math.exp(np.median(before))
                self._found.steps.append(
                    Change(
                        kind,
                        int(self._numbers[column]),
                        PEER_TIME,
                        duration(old),
                        duration(old * math.exp(move)),
                        self._timeline.revisions[ats[position - 1]],
                        self._timeline.revisions[ats[position]],
                        f"time of {peer} {math.expm1(move):+.0%}, which is not this commit's doing",
                    )
                )
        return times

    def _add_steps(self, times: _Times, noise: float, limit: float) -> None:
        positions = find_steps(times.judged, noise)
        last = len(times.judged) - 1
        if abs(times.judged[-1] - np.median(times.judged[max([last - 5, *positions, 0]) : last])) > limit:
            positions.append(last)
        for position, move, own in zip(
            positions, moves_at(times.judged, positions), moves_at(times.own, positions), strict=True
        ):
            cooled = min(moves_at(self._common[times.ats], [position])[0], 0) if move > 0 else 0
            if abs(move) >= _SMALLEST and _shared(own - cooled, move) / move > _OWN_SHARE:
                new = math.exp(np.median(times.own[position : position + 1]))
                self._found.steps.append(self._change(times, position - 1, position, new, move, ""))

    def _regression(self, times: _Times, begin: int, baseline: float, excess: float, limit: float) -> Change:
        """Blames the revision from which the series is nearer its present level than its baseline, unless it crept."""
        nearer = times.judged[begin + 1 :] - (baseline + excess / 2)
        first = len(times.judged) - 1 - int(np.cumsum(nearer[::-1]).argmax())
        allowed = f", where {math.expm1(limit):.0%} is allowed"
        new = math.exp(times.own[-1])
        (jump,) = moves_at(times.judged, [first], reach=3 if excess < 2 * _SMALLEST else 1)  # noise hides a small one
        if jump > excess * 0.55:
            level = float(np.median(times.judged[first:][-FULL_HISTORY:]) - baseline)
            new = math.exp(np.median(times.own[first:][-5:]))
            return self._change(times, first - 1, first, new, level if level > limit else excess, allowed)
        return self._change(times, begin, len(times.ats) - 1, new, excess, f" step by step{allowed}")

    def _change(self, times: _Times, before: int, after: int, new: float, move: float, remark: str) -> Change:
        old, revisions = new / math.exp(move), self._timeline.revisions
        return Change(
            "slower" if move > 0 else "faster",
            times.series,
            TIME,
            duration(old),
            duration(new),
            revisions[times.ats[before]],
            revisions[times.ats[after]],
            f"time {math.expm1(move):+.0%}{remark}",
            values=(old, new),
        )


def _shared(one: float, other: float) -> float:
    """The part of two moves that they have in common."""
    return sorted((one, other, 0.0))[1]


def _in_common(peers: list[np.ndarray]) -> np.ndarray:
    """The median of the peers' departures from their usual times. One that came late is lined up with the first."""
    matrix = np.array(sorted(peers, key=lambda times: -np.isfinite(times).sum())).T
    levels = medians(matrix)
    if np.isfinite(matrix).all():
        return np.median(matrix - levels, axis=1) if len(peers) > 2 else (matrix - levels).mean(axis=1)
    lined_up = medians(matrix - (matrix[:, :1] - levels[0]))
    return medians((matrix - np.where(np.isfinite(lined_up), lined_up, levels)).T)
