"""Judge one run against earlier ones of its kind."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from rudnn_conformance.history._record import Series
from rudnn_conformance.history._text import counted, duration, printable
from rudnn_conformance.history.analysis._statistics import COARSE_STEP, FULL_HISTORY, expect
from rudnn_conformance.history.analysis._tables import History, RecordedRun
from rudnn_conformance.history.analysis._trends import judged_times

REGRESSIONS = ("new failure", "vanished", "less accurate", "slower", "new spills")
IMPROVEMENTS = ("fixed", "more accurate", "faster", "fewer spills")

_WINDOW = 2 * FULL_HISTORY  # leaves room for runs that were cut short
# Fixed inputs give the same error every time, but a new order of summation moves it, the worst element's most.
# Column: its name, the factor that counts as a change, and the least difference that does.
_ACCURACY_STEPS = {"rms": ("RMS error", 1.25, 1e-12), "bound_share": ("error / bound", 1.5, 0.01)}


@dataclass(frozen=True)
class SeriesChange:
    """One way in which a series got better or worse between two runs."""

    kind: str  # one of REGRESSIONS or IMPROVEMENTS
    series: str
    evidence: str
    before: str
    after: str
    detail: str = ""
    replay: str = ""


@dataclass(frozen=True)
class Comparison:
    base: RecordedRun | None  # None for the first run of its kind
    head: RecordedRun
    changes: list[SeriesChange]  # regressions first
    notes: list[str]  # our own words, never a record's
    failed: int = 0  # without a base: how many of the head's series failed

    @property
    def regressions(self) -> list[SeriesChange]:
        return [change for change in self.changes if change.kind in REGRESSIONS]

    @property
    def table(self) -> pd.DataFrame:
        """The changes, one to a row."""
        return pd.DataFrame(map(asdict, self.changes)).rename(columns={"kind": "change"})

    @property
    def verdict(self) -> str:
        if self.base is None:
            return f"Nothing to compare with{but_failed(self.failed)}"
        return counted(len(self.regressions), "regression") if self.regressions else "No regression"


def compare_with_history(history: History, head: RecordedRun) -> Comparison:
    return _compare(history, [run for run in history.like(head) if run.number < head.number], head)


def compare_with_base(history: History, base: RecordedRun, head: RecordedRun) -> Comparison:
    """The runs before the base only say how noisy each series is."""
    earlier = [run for run in history.like(base) if run.number <= base.number and run is not head]
    return _compare(history, earlier, head, base)


def compare_with_any(history: History, bases: list[RecordedRun], head: RecordedRun, *, with_itself: bool) -> Comparison:
    alike = [run for run in bases if run.kind == head.kind]
    others = [run for run in alike if run is not head]
    if not others:
        return _compare(history, alike if with_itself else [], head)
    base = _last_complete(others)
    if len({run.header.commit for run in others}) > 1:  # a branch or folder brings its own history
        return _compare(history, [run for run in others if run.number <= base.number], head, base)
    return compare_with_base(history, base, head)


def _compare(
    history: History, earlier: Sequence[RecordedRun], head: RecordedRun, base: RecordedRun | None = None
) -> Comparison:
    """`earlier` holds runs of the head's kind, oldest first. Without a base, the last complete one serves."""
    notes = [f"The newer run is incomplete: {head.gaps}."] if head.gaps else []
    if not earlier:
        notes.append("No earlier run has this command, selection, profile and hardware.")
        return Comparison(None, head, [], notes, history.count_failed(head))
    anchored = base is not None
    base = base or _last_complete(earlier)
    before, after = history.results_of(base), history.results_of(head)
    failed = after["outcome"] == "failed"
    details = history.details(head) if (after["outcome"] != "passed").any() else {}
    window = [*(run for run in earlier[-_WINDOW:] if run is not head), head]
    changes = [
        *_outcome_changes(before, after, details),
        *_vanished(before, after, details),
        *_accuracy_changes(before, after),
        *_speed_changes(history, window, before, after, anchored, notes),
        *_spill_changes(before, after),
    ]
    if still_failing := int((before["outcome"].reindex(after.index[failed]) == "failed").sum()):
        notes.append(f"{counted(still_failing, 'series')} failed in both runs.")
    if added := len(after.index.difference(before.index)):
        notes.append(f"{counted(added, 'series')} appeared.")
    changes.sort(key=lambda change: (REGRESSIONS + IMPROVEMENTS).index(change.kind))
    return Comparison(base, head, changes, notes)


def but_failed(count: int) -> str:
    """Ends a sentence that says that nothing was compared, lest it read as a pass."""
    return f", but {counted(count, 'series')} failed in the newest run" if count else ""


def _last_complete(runs: Sequence[RecordedRun]) -> RecordedRun:
    """The last run that has no gaps, or else the last."""
    return next((run for run in reversed(runs) if not run.gaps), runs[-1])


def _change(kind: str, row: pd.Series, before: str, after: str, detail: str = "", replay: str = "") -> SeriesChange:
    return SeriesChange(kind, row["name"], row["evidence"], before, after, printable(detail), printable(replay))


def _outcome_changes(before: pd.DataFrame, after: pd.DataFrame, details: dict[int, Series]) -> Iterator[SeriesChange]:
    was = before["outcome"].astype(str).reindex(after.index, fill_value="absent").str.replace("_", " ")
    for number in after.index[(after["outcome"] == "failed") & (was != "failed")]:
        failures = details[number].failures if number in details else ()
        detail = (failures[0].message.strip().partition("\n")[0], failures[0].replay) if failures else ()
        yield _change("new failure", after.loc[number], was[number], "failed", *detail)
    for number in after.index[(after["outcome"] == "passed") & (was == "failed")]:
        yield _change("fixed", after.loc[number], "failed", "passed")


def _vanished(before: pd.DataFrame, after: pd.DataFrame, details: dict[int, Series]) -> Iterator[SeriesChange]:
    """What ran and no longer does. Hardware is left out, since shards may change machines."""
    identity = ["name", "evidence"]
    ran, runs = (table[table["outcome"].isin(["passed", "failed"])] for table in (before, after))
    gone = ran[~pd.MultiIndex.from_frame(ran[identity]).isin(pd.MultiIndex.from_frame(runs[identity]))]
    suites_left = set(zip(runs["subject"], runs["suite"], strict=True))
    for (subject, suite), group in gone.groupby(["subject", "suite"], sort=False):
        now = after["outcome"].astype(str).reindex(group.index, fill_value="absent").str.replace("_", " ")
        if (subject, suite) not in suites_left and len(group) > 1:
            name = str(suite) if subject == "rudnn" else f"{subject} · {suite}"
            evidence, count = group["evidence"].iloc[0], counted(len(group), "series")
            yield SeriesChange("vanished", name, evidence, count, now.iloc[0], "the whole suite")
            continue
        for number in group.index:
            reason = details[number].reason if number in details else ""
            yield _change("vanished", group.loc[number], str(group.at[number, "outcome"]), now[number], reason)


def _accuracy_changes(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[SeriesChange]:
    reported: list[int] = []
    for kind in ("less accurate", "more accurate"):
        for column, (measure, factor, least) in _ACCURACY_STEPS.items():
            old, new = before[column].reindex(after.index), after[column]
            larger, smaller = (new, old) if kind == "less accurate" else (old, new)
            for number in after.index[(larger > factor * smaller) & (larger > smaller + least)].difference(reported):
                reported.append(number)
                yield _change(kind, after.loc[number], f"{old[number]:.3g}", f"{new[number]:.3g}", measure)


def _spill_changes(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[SeriesChange]:
    old, new = before["spill_bytes"].reindex(after.index), after["spill_bytes"]
    for number in after.index[(new - old).abs() > 0]:
        kind = "new spills" if new[number] > old[number] else "fewer spills"
        yield _change(kind, after.loc[number], f"{old[number]:,.0f} B", f"{new[number]:,.0f} B")


def _speed_changes(
    history: History,
    runs: list[RecordedRun],
    before: pd.DataFrame,
    after: pd.DataFrame,
    anchored: bool,
    notes: list[str],
) -> list[SeriesChange]:
    timed = after[after["median"].notna()]
    if (timed["evidence"] != "gpu").any():
        notes.append("Interpreter timings say nothing about GPU speed, and are not judged.")
    times, peers = judged_times(history, runs, timed.index[timed["evidence"] == "gpu"])
    times = times.loc[:, times.iloc[-1].notna() & times.iloc[:-1].notna().any()]
    if times.empty:
        return []
    expected = expect(times.to_numpy()[:-1], anchored=anchored)
    if few := int((expected.runs < FULL_HISTORY).sum()):
        notes.append(
            f"Fewer than {FULL_HISTORY} earlier runs for {counted(few, 'series')}, "
            f"so only steps over {COARSE_STEP:.0%} are flagged there."
        )
    changes = []
    steps = times.to_numpy()[-1] - expected.level
    for number, step, limit in zip(map(int, times.columns), steps, expected.limit, strict=True):
        if abs(step) > limit:
            measure = f"time against {peers[number]}" if number in peers else "time"
            detail = f"{measure} {np.expm1(step):+.0%}, where {np.expm1(limit):.0%} is allowed"
            old, new = before["median"].get(number, np.nan), after.loc[[number]].iloc[0]
            shown = duration(old) if old > 0 else "not timed"
            changes.append(_change("slower" if step > 0 else "faster", new, shown, duration(new["median"]), detail))
    return changes
