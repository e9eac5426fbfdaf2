"""rudnn check: from a job to a table, a record and an exit status."""

import dataclasses
import os
import time
from contextlib import closing
from pathlib import Path

import torch
import typer

from rudnn import runtime
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.values import GENERATOR_VERSION
from rudnn_conformance._check.batches import SeriesKey
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.isolation import Isolated
from rudnn_conformance._check.job import Job
from rudnn_conformance._check.precompile import precompile
from rudnn_conformance._check.report import Report
from rudnn_conformance._check.requests import CAPTURED_PREFIX
from rudnn_conformance._check.session import run_pytest
from rudnn_conformance._check.tally import Tally
from rudnn_conformance._cli import options
from rudnn_conformance._cli.check_junit import entries_of
from rudnn_conformance._devices.choosing import describe, gpu_name
from rudnn_conformance._operations import operation
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.junit import write_junit
from rudnn_conformance.history import Recorder, start_run

_SAVE_EVERY_SECONDS = 2
_MOST_COMPILERS = 32  # more would cost memory, and leave each too few cases to pay for its start


def run_job(job: Job, settings: RunSettings, selection: list[str], history: Path, junit: Path | None) -> int:
    """The exit status."""
    with options.bad_arguments():
        whole_run = Report(job.suite_runs, job.all_batches)
        report = Report(job.suite_runs, job.batches, is_shard=job.shard[1] > 1)
    _refuse_what_would_fail_late(job, junit)
    gpu = gpu_name(settings.device)
    run = start_run(
        "check",
        gpu=gpu,
        selection=selection,
        profile=settings.profile,
        seed=settings.seed,
        generator=GENERATOR_VERSION,
        shard=job.shard,
    )
    recorder = Recorder(history, run)
    elsewhere = "its shard left no record"
    recorder.add(*(dataclasses.replace(series, reason=elsewhere) for series in whole_run.all_series()))
    recorder.add(*report.all_series())

    where = describe(settings.device)
    typer.echo(
        f"Checking {where} ({settings.profile} profile, seed {settings.seed}, cases: {report.missed()})", err=True
    )
    for suite in job.suite_runs if job.inputs else ():
        terminal.show("\n".join(operation(suite.removeprefix(CAPTURED_PREFIX)).capture.describe(job.inputs, settings)))
    errors: list[str] = []
    try:
        if gpu and not settings.foreign:
            _compile_first(job)
        errors = _run_batches(job, report, recorder)
    finally:
        recorder.add(*report.all_series())
        empty_shard = bool(job.all_batches) and not job.batches
        terminal.show("This shard has no cases: there are more shards than series." if empty_shard else str(report))
        if junit:
            write_junit(junit, entries_of(report, job.batches, errors), nested=True)
        typer.echo(f"Recorded in {recorder.finish(complete=not report.missed())}")
    if report.passed or empty_shard:
        return 0
    return 1 if report.failures else 2


def _refuse_what_would_fail_late(job: Job, junit: Path | None) -> None:
    with closing(Isolated(job.timeout)) as isolated:
        for suite_run in job.suite_runs.values():
            if suite_run.spec:
                isolated.load(suite_run)
    options.require_writable("--junit", junit)


def _compile_first(job: Job) -> None:
    cores = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    typer.echo(f"Compiling their kernels on {cores} cores", err=True)
    precompile(job, runtime.target_of(torch.device("cuda", 0)), cores)


def _run_batches(job: Job, report: Report, recorder: Recorder) -> list[str]:
    """Returns the tracebacks of the batches on which a suite's own code broke."""
    unsaved: set[SeriesKey] = set()
    saved_at, so_far = time.monotonic(), Tally()

    def on_batch(key: SeriesKey, name: str, tally: Tally) -> None:
        nonlocal saved_at
        report.add(key, name, tally)
        so_far.add(tally)
        unsaved.add(key)
        if tally.findings or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
            recorder.add(*map(report.series, unsaved))
            unsaved.clear()
            saved_at = time.monotonic()
        advance(so_far.outcomes.total(), f"{so_far.outcomes['failed']} failed  {key.suite}")

    with terminal.progress(report.missed(), "cases") as advance:
        errors = run_pytest(job, on_batch)
        with closing(Isolated(job.timeout)) as isolated:
            checker = Checker(isolated.judge, job.deadline)
            for batch in () if errors else report.added_batches():
                on_batch(batch.series, batch.name, checker.run(job.suite_runs[batch.suite.name], batch))
    if errors:
        terminal.show(
            f"rudnn's own code failed on {len(errors)} batches, which count as not run. The first:\n{errors[0]}\n"
        )
    return errors
