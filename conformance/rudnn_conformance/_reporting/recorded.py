"""The way from a run's series to its report, its record, its JUnit file and its exit status."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.junit import Entry, write_junit
from rudnn_conformance._reporting.status import Status
from rudnn_conformance._reporting.text import count_outcomes, name_of, paragraphs
from rudnn_conformance.history import Recorder, Series

Wording = Callable[[Sequence[Series]], str]


@contextmanager
def reported(
    recorder: Recorder,
    report: Wording,
    junit: Path | None = None,
    *,
    summary: Wording | None = count_outcomes,
    tests: Callable[[Sequence[Series]], Iterable[Entry]] | None = None,
) -> Iterator[None]:
    """However the block ends, show and save what there is. Then exit, unless the run passed.

    With `summary`, a verdict line in those words ends the report. JUnit has a test for each series, unless `tests`
    gives others: those are laid out as pytest's are.
    """
    ending = Status.INCOMPLETE  # if the block raises
    try:
        yield
        ending = Status.PASSED
    finally:
        results = recorder.run.series
        outcomes = {series.outcome for series in results}
        status = Status.worst([ending, Status.of(outcomes)])
        terminal.show(paragraphs([report(results)], [status.line(summary(results))] if summary else []))
        if junit:
            write_junit(junit, list(tests(results) if tests else map(_entry, results)), nested=bool(tests))
        is_complete = ending is Status.PASSED and "not_run" not in outcomes
        typer.echo(f"Recorded in {recorder.finish(complete=is_complete)}")
    if status is not Status.PASSED:
        raise typer.Exit(status.value)


def entry_of(series: Series, group: str, name: str) -> Entry:
    failures = [failure.message for failure in series.failures]
    return Entry(group, name, failures, skipped=series.reason if series.outcome == "not_run" else None)


def _entry(series: Series) -> Entry:
    name = f"{series.subject}, {series.case}" if series.detection else name_of(series)
    return entry_of(series, series.target or series.suite, name)
