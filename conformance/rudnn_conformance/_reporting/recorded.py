"""The way from a run's series to its report, its record, its JUnit file and its exit status."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.junit import Entry, write_junit
from rudnn_conformance.history import Recorder, Series


@contextmanager
def reported(
    recorder: Recorder, report: Callable[[Sequence[Series]], str], junit: Path | None = None
) -> Iterator[None]:
    """However the block ends, show and save what there is. Then exit with 1 for a failure, or 2 if some was not run."""
    try:
        yield
    finally:
        results = recorder.run.series
        outcomes = {series.outcome for series in results}
        terminal.show(report(results))
        if junit:
            write_junit(junit, [*map(_entry, results)])
        typer.echo(f"Recorded in {recorder.finish(complete='not_run' not in outcomes)}")
    if outcomes & {"failed", "not_run"}:
        raise typer.Exit(1 if "failed" in outcomes else 2)


def _entry(series: Series) -> Entry:
    from rudnn_conformance._performance.series import name_of

    return Entry(
        series.target or series.suite,
        f"{series.subject}, {series.case}" if series.detection else name_of(series),
        [failure.message for failure in series.failures],
        skipped=series.reason if series.outcome == "not_run" else None,
    )
