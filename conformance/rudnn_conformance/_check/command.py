"""`rudnn check`: from a job to a table, a record and an exit status."""

import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from hypothesis.configuration import set_hypothesis_home_dir

from rudnn import runtime
from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.values import GENERATOR_VERSION
from rudnn_conformance._check.batches import Batch, SeriesKey
from rudnn_conformance._check.job import CheckJob
from rudnn_conformance._check.known.describing import entries_for
from rudnn_conformance._check.known.entries import NEVER_ACCEPTED, KnownFailure, RunIdentity
from rudnn_conformance._check.known.file import add_known
from rudnn_conformance._check.precompile import precompile
from rudnn_conformance._check.requests import CAPTURED_PREFIX, SuiteRun
from rudnn_conformance._check.results.junit import entries_of
from rudnn_conformance._check.results.report import Report
from rudnn_conformance._check.results.tally import Tally
from rudnn_conformance._devices.choosing import describe, gpu_name
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.junit import write_junit
from rudnn_conformance._reporting.run_options import RunOptions
from rudnn_conformance._reporting.status import Status
from rudnn_conformance._workers.pool import JobError
from rudnn_conformance.history import Recorder

_SAVE_EVERY_SECONDS = 2
_MOST_TIME_ON_SAVING = 0.1  # grouping a long run's failures takes a while, and must not hold the run up
_MOST_COMPILERS = 32  # more would cost memory, and leave each too few cases to pay for its start


def suite_runs_of(
    settings: RunSettings, suites: Sequence[str], specs: Mapping[str, str], inputs: str
) -> dict[str, SuiteRun]:
    """`specs` holds the SPEC given with each flag: registered operations, or else "operation" and "subject"."""
    folder = str(Path.cwd())
    if signature := settings.supports.signature:
        if inputs or "operation" in specs:
            raise ValueError("--signature does not go with --inputs or --operation")
        for key in specs:
            _operations.operation(key).require_signature(signature)
    if "operation" in specs:
        run = SuiteRun.of_operation(specs["operation"], settings, specs["subject"], folder)
        return {run.suite: run}
    if inputs:
        named = {CAPTURED_PREFIX + key: spec for key, spec in (specs or {_operations.key_for(inputs): ""}).items()}
    elif specs:
        named = {_operations.operation(key).name: spec for key, spec in specs.items()}
    else:
        named = {suite.name: "" for suite in _operations.select(suites)}
    return {name: SuiteRun(name, settings, spec, folder) for name, spec in named.items()}


def run_job(
    job: CheckJob, settings: RunSettings, selection: list[str], options: RunOptions, write_known: Path | None = None
) -> Status:
    try:
        whole_run = Report(job.suite_runs, job.all_batches)
    except ValueError as error:  # from drawing the cases
        raise CannotRunError(str(error)) from error
    report = Report(job.suite_runs, job.batches, is_shard=job.shard[1] > 1, known=job.known)
    job.require_subjects()
    job.confirm_known()
    gpu = gpu_name(settings.device)
    recorder = options.recorder("check", selection, gpu=gpu, generator=GENERATOR_VERSION, shard=job.shard)
    recorder.add(*(dataclasses.replace(series, reason="its shard left no record") for series in whole_run.all_series()))
    recorder.add(*report.all_series())

    where = describe(settings.device)
    _tell(f"Checking {where} ({settings.profile} profile, seed {settings.seed}, cases: {report.missed()})")
    for suite in job.suite_runs if job.inputs else ():
        capture = _operations.operation(suite.removeprefix(CAPTURED_PREFIX)).capture
        terminal.show("\n".join(capture.describe(job.inputs, settings) if capture else ()))
    errors: list[str] = []
    empty_shard = bool(job.all_batches) and not job.batches
    try:
        if gpu and not settings.foreign:
            cores = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
            _tell(f"Compiling their kernels on {cores} cores")
            precompile(job, runtime.target_of(torch.device("cuda", 0)), cores)
        _run_batches(job, settings, report, recorder, errors)
    finally:
        recorder.add(*report.all_series())
        for warning in job.examples.warnings if job.examples else ():
            terminal.show(f"warning: {warning}")
        if errors:
            opening = f"The suite's own code failed on {len(errors)} batches, which count as not run."
            terminal.show(f"{opening} The first:\n{errors[0]}\n")
        terminal.show("This shard has no cases: there are more shards than series." if empty_shard else str(report))
        if options.junit:
            write_junit(options.junit, entries_of(report, job.batches, errors), nested=True)
        terminal.show(f"Recorded in {recorder.finish(complete=not report.missed())}")
    if write_known:
        terminal.show(_write_known(write_known, job, report))
    return Status.PASSED if empty_shard else report.status


def _write_known(path: Path, job: CheckJob, report: Report) -> str:
    """Returns what it did."""
    if report.missed():
        return f"Nothing was added to {path}: it takes a whole run to tell which cases fail."
    entries: dict[KnownFailure, str] = {}
    failures = report.failures
    for name, suite_run in job.suite_runs.items():
        shrunk = [finding.case for finding in failures if finding.suite_run == suite_run]
        entries |= entries_for(RunIdentity.of(suite_run), report.total_of(name).sightings, shrunk)
    add_known(path, entries)
    hung = any(finding.mismatch.check == NEVER_ACCEPTED for finding in failures)
    return f"Entries added to {path}: {len(entries)}." + " A hang cannot be accepted." * hung


def _run_batches(job: CheckJob, settings: RunSettings, report: Report, recorder: Recorder, errors: list[str]) -> None:
    unsaved: set[SeriesKey] = set()
    next_save, so_far = time.monotonic() + _SAVE_EVERY_SECONDS, Tally()

    def on_batch(batch: Batch, tally: Tally | JobError) -> None:
        nonlocal next_save
        if isinstance(tally, JobError):
            errors.append("\n".join([batch.name, *getattr(tally, "__notes__", [str(tally)])]))
            return
        report.add(batch, tally)
        has_news = any(finding not in so_far.findings for finding in tally.findings)
        so_far.add(tally)
        unsaved.add(batch.series)
        if job.examples and settings.searches:
            job.examples.save(tally.findings)
        if (started := time.monotonic()) > next_save or has_news:
            recorder.add(*map(report.series, unsaved))
            unsaved.clear()
            next_save = started + max(_SAVE_EVERY_SECONDS, (time.monotonic() - started) / _MOST_TIME_ON_SAVING)
        advance(so_far.outcomes.total(), f"{so_far.outcomes['failed']} failed  {batch.suite.name}")

    with terminal.progress(lambda: report.planned, "cases") as advance, _hypothesis_in_scratch():
        job.run(on_batch, afterwards=(batch for batch in report.added_batches() if not errors))


@contextmanager
def _hypothesis_in_scratch() -> Iterator[None]:
    """It would leave a cache in the user's folder."""
    with tempfile.TemporaryDirectory(prefix="rudnn-") as scratch:
        set_hypothesis_home_dir(scratch)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)


def _tell(progress: str) -> None:
    print(progress, file=sys.stderr)
