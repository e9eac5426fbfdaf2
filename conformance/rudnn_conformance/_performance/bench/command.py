"""`rudnn bench` from start to end: choose the workloads, run them, and report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from rudnn_conformance._devices.choosing import evidence_of, gpu_name
from rudnn_conformance._performance.bench.benchmark_json import TEST_MODULE, write_benchmark_json
from rudnn_conformance._performance.bench.counting import counted_workloads
from rudnn_conformance._performance.bench.measuring import peer_names
from rudnn_conformance._performance.bench.report import bench_report
from rudnn_conformance._performance.bench.run import BenchRun
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching, tiny_benchmarks
from rudnn_conformance._performance.workloads.base import SUBJECT
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.junit import Entry
from rudnn_conformance._reporting.recorded import entry_of, reported
from rudnn_conformance._reporting.series import count_outcomes, name_of
from rudnn_conformance.history import Recorder, Series, start_run


def run_bench(
    patterns: Sequence[str],
    *,
    flex: bool | None,
    device: str,
    profile: str,
    effort: int,
    seed: int,
    history: Path,
    junit: Path | None,
    benchmark_json: Path | None,
    workers: int,
    deadline: float,
) -> None:
    gpu = gpu_name(device)
    timed, counted = (benchmarks(), []) if gpu else (tiny_benchmarks(), counted_workloads())
    chosen = matching(patterns, by_name(timed + counted)).values()
    timed, counted = ([workload for workload in kind if workload in chosen] for kind in (timed, counted))
    run = BenchRun(timed, counted, device, bool(gpu) if flex is None else flex, effort, seed, deadline)
    selection = [*patterns, *([] if run.flex == bool(gpu) else ["--flex" if flex else "--no-flex"])]
    recorder = Recorder(history, start_run("bench", gpu=gpu, selection=selection, profile=profile, seed=seed))
    recorder.add(*run.planned())

    typer.echo(f"Running {len(chosen)} workloads {f'on {gpu}' if gpu else 'in the interpreter'}", err=True)
    with (
        reported(
            recorder, bench_report, junit, summary=count_outcomes, tests=lambda: [*_tests(run, recorder.run.series)]
        ),
        terminal.progress(len(chosen), "workloads") as advance,
    ):
        try:
            if gpu and workers > 1:
                run.warm_caches(workers)
            for done, series in enumerate(run.results(), 1):
                recorder.add(series)
                advance(done, name_of(series))
        finally:
            if benchmark_json:
                write_benchmark_json(benchmark_json, run.samples, evidence_of(device))


def _tests(run: BenchRun, results: Sequence[Series]) -> Iterator[Entry]:
    """For JUnit: a test for each contender of a timed workload, and one for each counted workload."""
    for workload, series in zip(run.timed + run.counted, results, strict=True):
        if workload in run.counted:
            yield entry_of(series, TEST_MODULE, f"test_counted_work[{workload.name}]")
            continue
        yield entry_of(series, TEST_MODULE, f"test_speed[{workload.name}-{SUBJECT}]")
        for name in peer_names(workload):
            if series.outcome == "passed":
                why_not = series.peers[name].refusal or None
            else:
                why_not = series.reason or "rudnn failed, so nothing was timed"
            yield Entry(TEST_MODULE, f"test_speed[{workload.name}-{name}]", skipped=why_not)
