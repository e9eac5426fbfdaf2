"""What `compile`, `bench` and `tune` share: some options, and the way from a run's results to its exit status."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from xml.etree import ElementTree

import typer

from rudnn_conformance._cli import options, terminal
from rudnn_conformance._engine.errors import CannotRunError
from rudnn_conformance.history import Recorder, Series

CORES = min(len(os.sched_getaffinity(0)), 16)
EFFORT = {"quick": 1, "ci": 2, "nightly": 5}  # multiplies the rounds of timing

WorkloadsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="WORKLOAD", help="A part of a name, such as decode or 'dense*d128'. Default: all."),
]
TimeLimitOption = Annotated[float | None, typer.Option("--time-limit", metavar="SECONDS", min=0, help="Stop then.")]
EffortOption = Annotated[options.Profile, typer.Option("--profile", help="ci and nightly time more rounds.")]
OrderOption = Annotated[
    int, typer.Option("--seed", min=0, metavar="N", help="Shuffles the turns of timing, not the data.")
]


def deadline_after(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def require_writable(flag: str, path: Path | None) -> None:
    """Find out now, rather than after the work is done."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
    except OSError as error:
        raise CannotRunError(f"{flag} {path} cannot be written: {error.strerror}") from error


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
    from rudnn_conformance._performance.reports import name_of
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
