"""The study's results as text."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby

from rudnn_conformance._reporting.status import Status
from rudnn_conformance._reporting.text import aligned
from rudnn_conformance.history import Detection, Series

_JUDGES: dict[str, Callable[[Detection], bool | None]] = {
    "rudnn check": lambda found: bool(found.caught_by),
    "allclose at 1e-2": lambda found: found.allclose,
    "within twice eager's error": lambda found: found.twice_eager,
}

Runs = list[tuple[Series, Detection]]  # one subject's, by seed


def study_report(results: Sequence[Series]) -> str:
    ran = [(series, series.detection) for series in results if series.detection and series.outcome != "not_run"]
    ran.sort(key=lambda pair: (pair[0].suite, pair[1].kind, pair[0].subject))
    subjects = [list(runs) for _, runs in groupby(ran, key=lambda pair: pair[0].subject)]
    faults = [runs for runs in subjects if runs[0][1].faulty]
    correct = [runs for runs in subjects if not runs[0][1].faulty]
    sections = [_fault_table(faults), _correct_table(correct), _problems(results), _scores(faults, correct)]
    seconds = sum(series.figures.get("CPU seconds", 0) for series in results)
    evidence = " and ".join(sorted({series.evidence for series in results}))
    sections.append(f"{_verdict(results)} Evidence: {evidence}. CPU time: {seconds:.0f} s.")
    return "\n\n".join(filter(None, sections))


def _alarms(runs: Runs, judge: str) -> list[bool]:
    """One for each seed, or none where the judge does not apply."""
    return [alarm for _, found in runs if (alarm := _JUDGES[judge](found)) is not None]


def _shares(runs: Runs) -> list[str]:
    alarms = [_alarms(runs, judge) for judge in _JUDGES]
    return [f"{sum(each)}/{len(each)}" if each else "-" for each in alarms]


def _fault_table(faults: list[Runs]) -> str:
    rows: list[Sequence[str]] = [("suite", "fault", "caught by", "after cases", "rudnn", "allclose", "2 × eager")]
    for runs in faults:
        checks = dict.fromkeys(found.caught_by or "NOTHING" for _, found in runs)
        counts = ", ".join(str(series.cases) for series, _ in runs)
        rows.append((runs[0][0].suite, runs[0][0].subject, ", ".join(checks), counts, *_shares(runs)))
    return f"Seeded faults, and at how many seeds each was caught\n{aligned(rows)}" if faults else ""


def _correct_table(correct: list[Runs]) -> str:
    rows: list[Sequence[str]] = [("suite", "function", "class", "cases", "rudnn", "allclose", "2 × eager")]
    for runs in correct:
        first, cases = runs[0][0], sum(series.cases for series, _ in runs)
        rows.append((first.suite, first.subject, first.notes["precision"], str(cases), *_shares(runs)))
    return f"Correct functions, and at how many seeds each had a false alarm\n{aligned(rows)}" if correct else ""


def _problems(results: Sequence[Series]) -> str:
    lines = []
    for series in results:
        for failure in series.failures:
            lines.append(f"{series.subject}, {series.case}: {failure.message}")
            lines += [f"  case: {failure.case}"] if failure.case else []
        if series.outcome == "not_run" and series.reason:
            lines.append(f"{series.subject}, {series.case}: not run: {series.reason}")
    return "\n".join(lines)


def _scores(faults: list[Runs], correct: list[Runs]) -> str:
    rows = [("judge", "faults caught at every seed", "false alarms")]
    for judge in _JUDGES:
        caught = [all(alarms) for runs in faults if (alarms := _alarms(runs, judge))]
        false = [alarm for runs in correct for alarm in _alarms(runs, judge)]
        rows.append((judge, f"{sum(caught)} of {len(caught)}", f"{sum(false)} of {len(false)} runs"))
    return aligned(rows)


def _verdict(results: Sequence[Series]) -> str:
    outcomes = Counter(series.outcome for series in results)
    status = Status.of(outcomes)
    summaries = {
        Status.FAILED: f"{outcomes['failed']} of {len(results)} runs missed a fault or raised a false alarm.",
        Status.INCOMPLETE: f"{outcomes['not_run']} of {len(results)} runs were not made.",
        Status.PASSED: f"all {len(results)} runs gave the right verdict.",
    }
    return status.line(summaries[status])
