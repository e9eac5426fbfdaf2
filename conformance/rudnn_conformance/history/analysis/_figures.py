"""Figures that are the same in every run of the same code: errors on fixed inputs, resources, and counts of cases."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rudnn_conformance.history._text import figure
from rudnn_conformance.history.analysis._noise import without_spikes
from rudnn_conformance.history.analysis._statistics import SMALLEST_STEP
from rudnn_conformance.history.analysis._tables import RecordedRun
from rudnn_conformance.history.analysis._timeline import REGRESSIONS, Change, Findings, Timeline

_JITTER_MULTIPLE = 6


@dataclass(frozen=True)
class Measure:
    name: str
    column: str
    worse: str  # the kinds of its changes
    better: str
    factor: float = 1.0  # a regression is worse than the baseline by over this factor,
    least: float = 0.0  # and by over this difference
    alike: Callable[[RecordedRun], Hashable] = lambda run: run.conditions  # runs whose values can be compared
    text: Callable[[float], str] = figure
    more_is_better: bool = False

    def is_worse(self, new: np.ndarray, old: np.ndarray, factor: float | None = None) -> np.ndarray:
        larger, smaller = (old, new) if self.more_is_better else (new, old)
        return (larger > (factor or self.factor) * smaller) & (larger > smaller + self.least)


def _in_bytes(count: float) -> str:
    return f"{count:,.0f} B"


def _inputs(run: RecordedRun) -> tuple[str, ...]:
    """A precision class moves the bounds, and not the errors."""
    return tuple(word for word in run.conditions if not word.startswith("--precision "))


# A new order of summation moves the errors, the worst element's most.
ACCURACY = (
    Measure("RMS error", "rms", "less accurate", "more accurate", 1.25, 1e-12, _inputs),
    Measure("error / bound", "bound_share", "less accurate", "more accurate", 1.5, 0.01),
)
RESOURCES = (
    Measure("spills", "spill_bytes", "new spills", "fewer spills", text=_in_bytes),
    Measure("registers", "registers", "more registers", "fewer registers"),
    Measure("shared memory", "shared_bytes", "more shared memory", "less shared memory", text=_in_bytes),
)
_COVERAGE = (
    Measure(
        "unsupported cases",
        "unsupported_share",
        "fewer cases",
        "more cases",
        least=0.05,
        alike=lambda run: (run.header.profile, run.header.seed),
        text="{:.0%}".format,
    ),
    Measure("cases", "cases", "fewer cases", "more cases", 1.3, 4, lambda run: run.header.profile, more_is_better=True),
)


def figure_findings(timeline: Timeline) -> Findings:
    rows = timeline.rows
    checked = timeline.history.series["command"].to_numpy()[rows["series"]] == "check"
    passed = (rows["outcome"] == "passed").to_numpy()
    rows = rows.assign(unsupported_share=rows["unsupported"] / (rows["cases"] + rows["unsupported"]))
    generators = np.array([run.header.generator for run in timeline.history.runs], float)
    # Each CPU sums in its own order. That moves float32's errors by half, and hardly those of a rounded result.
    rounded = timeline.history.series["dtype"].isin(["float16", "bfloat16"]).to_numpy()
    kin_in_error = pd.factorize(np.where(rounded, timeline.kin, -1 - np.arange(len(rounded))))[0]
    found = Findings([], [], [])
    for measures, usable in ((ACCURACY, passed), (RESOURCES, True), (_COVERAGE, passed & checked)):
        for measure in measures:
            values = rows[measure.column].to_numpy()
            table = rows.loc[usable & np.isfinite(values), ["series", "run", "at"]]
            runs = table["run"].to_numpy()
            table = table.assign(
                kin=(kin_in_error if measure in ACCURACY else timeline.kin)[table["series"]],
                value=values[table.index],
                track=timeline.codes(measure.alike)[runs],
                generator=generators[runs] * (measure in ACCURACY),
            )
            _follow(timeline, measure, table, found)
    if len({run.header.generator for revision in timeline.revisions[-2:] for run in _checks(revision.runs)}) > 1:
        found.notes.append("The input generator is new, so errors are not compared across it.")
    return found


def _checks(runs: tuple[RecordedRun, ...]) -> list[RecordedRun]:
    return [run for run in runs if run.header.command == "check"]


def _follow(timeline: Timeline, measure: Measure, table: pd.DataFrame, found: Findings) -> None:
    count, kin, values = len(timeline.history.series), table["kin"].to_numpy(), table["value"].to_numpy()
    lowest, highest = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(lowest, kin, values)
    np.maximum.at(highest, kin, values)
    table = table[(lowest < highest)[kin]].sort_values(["kin", "track", "at", "generator", "value"])
    table = table.drop_duplicates(["kin", "track", "at"], keep="last")
    columns = [table[name].to_numpy() for name in ("series", "at", "value", "generator")]
    for positions in table.groupby(["kin", "track"]).indices.values():
        if len(positions) > 1:
            one = _Track(timeline, measure, *(column[positions] for column in columns))
            found.steps.extend(one.steps())
            if measure.worse in REGRESSIONS and (change := one.regression()):
                found.standing.append(change)


@dataclass(frozen=True)
class _Track:
    """The values of one measure for a series and its kin, a revision each."""

    timeline: Timeline
    measure: Measure
    series: np.ndarray
    ats: np.ndarray
    values: np.ndarray
    generators: np.ndarray

    def steps(self) -> list[Change]:
        factor = self.measure.factor
        if self.measure in ACCURACY:  # smaller steps are shown than are judged, unless the error differs in every run
            jitter = np.median(np.abs(np.diff(self.values))) / max(np.median(self.values), np.finfo(float).tiny)
            factor = min(factor, 1 + max(SMALLEST_STEP, _JITTER_MULTIPLE * jitter * (len(self.values) > 3)))
        return [self._change(index - 1, index, self.values[index - 1], index) for index in self._jumps(factor)]

    def regression(self) -> Change | None:
        """The last value against the best since the baseline began."""
        measure, values = self.measure, self.values.copy()
        start = self.timeline.accepted_from(self.series[-1], measure.name, self.ats, values)
        for index in np.flatnonzero(np.diff(self.generators)) + 1:  # what stood before the new inputs still stands
            seen = np.flatnonzero(self.generators[:index] == self.generators[index])
            old, new = (values[seen[-1]], self.values[seen[-1]]) if len(seen) else (values[index - 1], values[index])
            values[:index] = values[:index] * (new / old) if old > 0 and new > 0 else new
        if self.timeline.against_base:
            start = max([start, *(index for index in self._jumps() if self.ats[index] < self.timeline.last)])
        earlier = values[start:-1]
        if not len(earlier):
            return None
        if measure in ACCURACY:  # one lucky run of a kernel with atomics is no baseline
            earlier = np.concatenate([earlier[:1], without_spikes(earlier)[1:-1], earlier[-1:]])[-len(earlier) :]
        best = earlier.max() if measure.more_is_better else earlier.min()
        over = measure.is_worse(values[start:], best)
        if not over[-1]:
            return None
        first = start + int(np.flatnonzero(~over).max(initial=0)) + 1
        if measure.is_worse(values[first], values[first - 1]):
            return self._change(first - 1, first, best, -1)
        last_best = start + int(np.flatnonzero(earlier == best)[-1])
        return self._change(last_best, max(first, last_best + 1), best, -1, ", step by step")

    def _jumps(self, factor: float | None = None) -> list[int]:
        old, new = self.values[:-1], self.values[1:]
        moved = self.measure.is_worse(new, old, factor) | self.measure.is_worse(old, new, factor)
        return (np.flatnonzero(moved & (np.diff(self.generators) == 0)) + 1).tolist()

    def _change(self, last_before: int, first_after: int, old: float, shown: int, how: str = "") -> Change:
        measure, new, revisions = self.measure, float(self.values[shown]), self.timeline.revisions
        return Change(
            measure.worse if (new > old) != measure.more_is_better else measure.better,
            int(self.series[shown]),
            measure.name,
            measure.text(old),
            measure.text(new),
            revisions[self.ats[last_before]],
            revisions[self.ats[first_after]],
            measure.name + (f" ×{figure(new / old)}" if measure in ACCURACY and old > 0 else "") + how,
            values=(float(old), new),
        )
