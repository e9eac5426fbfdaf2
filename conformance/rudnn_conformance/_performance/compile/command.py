"""`rudnn compile` from start to end: choose the calls, build them, and report."""

from collections.abc import Sequence
from pathlib import Path

import typer

from rudnn.runtime import TARGETS, compile_only
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.compile.report import compile_report
from rudnn_conformance._performance.compile.sweep import compile_jobs, run_jobs
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.series import count_outcomes, name_of
from rudnn_conformance.history import Recorder, start_run


def run_compile(
    patterns: Sequence[str],
    *,
    targets: Sequence[str],
    profile: str,
    seed: int,
    history: Path,
    junit: Path | None,
    workers: int,
) -> None:
    targets = list(dict.fromkeys(targets or TARGETS))
    try:
        for name in targets:
            with compile_only(name):  # refuses an unknown target, and an environment in which nothing is compiled
                pass
    except (ValueError, RuntimeError) as error:
        raise CannotRunError(str(error)) from error
    jobs = compile_jobs(patterns, targets, profile, seed)
    selection = [*patterns, *(f"--target {name}" for name in targets if len(targets) < len(TARGETS))]
    recorder = Recorder(history, start_run("compile", selection=selection, profile=profile, seed=seed))

    typer.echo(f"Building {len(jobs)} calls for {', '.join(targets)}; Triton's cache makes later runs quick", err=True)
    waiting = set(jobs)
    with (
        reported(recorder, compile_report, junit, summary=count_outcomes),
        terminal.progress(len(jobs), "calls") as advance,
    ):
        try:
            for job, results in run_jobs(jobs, workers):
                recorder.add(*results)
                waiting.remove(job)
                advance(len(jobs) - len(waiting), name_of(job.blank))
        finally:
            recorder.add(*(job.blank for job in waiting))
