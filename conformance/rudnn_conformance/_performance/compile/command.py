"""`rudnn compile` from start to end: choose the calls, build them, and report."""

import random
from collections.abc import Iterator, Sequence
from operator import methodcaller

import typer

from rudnn.runtime import TARGETS, compile_only
from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import drawn_cases
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.compile.building import (
    TUNED_TARGET,
    DrawnJob,
    RecompileJob,
    WorkloadJob,
    benchmark_targets,
    recompile_jobs,
)
from rudnn_conformance._performance.compile.report import compile_report
from rudnn_conformance._performance.workloads import benchmarks, matching, plan_probes
from rudnn_conformance._performance.workloads.series import judged
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.run_options import RunOptions
from rudnn_conformance._reporting.text import name_of
from rudnn_conformance._workers.pool import JobError, Pool
from rudnn_conformance.history import Failure, Series

CompileJob = WorkloadJob | DrawnJob | RecompileJob

_DRAWN_PER_SUITE = {"quick": 0, "ci": 4, "nightly": 40}


def run_compile(patterns: Sequence[str], options: RunOptions, targets: Sequence[str]) -> None:
    targets = list(dict.fromkeys(targets or TARGETS))
    try:
        for name in targets:
            with compile_only(name):  # refuses an unknown target, and an environment in which nothing is compiled
                pass
    except (ValueError, RuntimeError) as error:
        raise CannotRunError(str(error)) from error
    jobs = compile_jobs(patterns, targets, options.profile, options.seed)
    selection = [*patterns, *(f"--target {name}" for name in targets if len(targets) < len(TARGETS))]
    recorder = options.recorder("compile", selection)

    typer.echo(f"Building {len(jobs)} calls for {', '.join(targets)}; Triton's cache makes later runs quick", err=True)
    waiting = set(jobs)
    with reported(recorder, compile_report, options.junit), terminal.progress(len(jobs), "calls") as advance:
        try:
            with Pool(options.workers) as pool:
                for job, got in pool.map(methodcaller("run"), jobs):
                    recorder.add(*([_unbuilt(job, got)] if isinstance(got, JobError) else got))
                    waiting.remove(job)
                    advance(len(jobs) - len(waiting), name_of(job.blank))
        finally:
            recorder.add(*(job.blank for job in waiting))


def compile_jobs(patterns: Sequence[str], targets: Sequence[str], profile: str, seed: int) -> list[CompileJob]:
    """The probes for every target, every benchmark for an H100, and the dense ones for consumer GPUs too.

    The longer profiles add some drawn cases.
    """
    named: dict[str, list[CompileJob]] = {}
    for workload in benchmarks():
        built_for = [name for name in benchmark_targets(workload) if name in targets]
        named[workload.name] = [WorkloadJob(workload, name, is_benchmark=True) for name in built_for]
    for workload in plan_probes():
        jobs = named.setdefault(workload.name, [])
        others = [
            target for target in filter(workload.runs_on, targets) if all(job.blank.target != target for job in jobs)
        ]
        jobs += [WorkloadJob(workload, target, is_benchmark=False) for target in others]
    for job in recompile_jobs():
        named[f"{job.workload.suite}/{job.workload.case}/lengths"] = [job] * (TUNED_TARGET in targets)
    for drawn in drawn_jobs(targets, _DRAWN_PER_SUITE[profile], seed):
        named.setdefault(f"{drawn.suite}/drawn", []).append(drawn)
    chosen = [job for jobs in matching(patterns, named).values() for job in jobs]
    if not chosen:
        asked = " or ".join(targets)
        raise CannotRunError(f"those workloads are not built for {asked}; all are built for {TUNED_TARGET}")
    return chosen


def drawn_jobs(targets: Sequence[str], per_suite: int, seed: int) -> Iterator[DrawnJob]:
    """A seeded sample of the cases that `rudnn check` runs, dealt out to the targets in turn."""
    dealer, turn = random.Random(seed), seed
    for suite in _operations.select() if per_suite else ():
        cases = drawn_cases(suite, RunSettings(seed=seed))
        for number, case in enumerate(dealer.sample(cases, min(per_suite, len(cases))), 1):
            turn += 1
            yield DrawnJob(suite.name, case, number, targets[turn % len(targets)])


def _unbuilt(job: CompileJob, error: JobError) -> Series:
    case = repr(job.case) if isinstance(job, DrawnJob) else ""
    return judged(job.blank, [Failure("build", f"does not build: {error}", case=case)])
