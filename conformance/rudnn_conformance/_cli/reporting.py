"""The way from a run's series to its report, its record, its JUnit file and its exit status."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import typer

from rudnn_conformance._cli import terminal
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
            _write_junit(junit, results)
        typer.echo(f"Recorded in {recorder.finish(complete='not_run' not in outcomes)}")
    if outcomes & {"failed", "not_run"}:
        raise typer.Exit(1 if "failed" in outcomes else 2)


def _write_junit(path: Path, results: Sequence[Series]) -> None:
    from rudnn_conformance._performance.series import name_of
    from rudnn_conformance.history._text import printable

    failed, skipped = (str(sum(series.outcome == outcome for series in results)) for outcome in ("failed", "not_run"))
    suite = ElementTree.Element("testsuite", name="rudnn", tests=str(len(results)), failures=failed, skipped=skipped)
    for series in results:
        name = f"{series.subject}, {series.case}" if series.detection else name_of(series)
        test = ElementTree.SubElement(suite, "testcase", classname=series.target or series.suite, name=name)
        for failure in series.failures:
            ElementTree.SubElement(test, "failure", message=printable(failure.message))
        if series.outcome == "not_run":
            ElementTree.SubElement(test, "skipped", message=series.reason)
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
