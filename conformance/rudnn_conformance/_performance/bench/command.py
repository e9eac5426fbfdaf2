"""`rudnn bench` from start to end: a worker process measures one workload after another, and each gives a series."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import typer

from rudnn.runtime import target_of
from rudnn_conformance._devices.choosing import evidence_of, gpu_name
from rudnn_conformance._performance.bench import counting
from rudnn_conformance._performance.bench.benchmark_json import TEST_MODULE, write_benchmark_json
from rudnn_conformance._performance.bench.measuring import Measurement, measure, peer_names, warm_caches
from rudnn_conformance._performance.bench.report import bench_report
from rudnn_conformance._performance.bench.targets import NOT_RUN, standing
from rudnn_conformance._performance.bench.timing import Samples
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching, tiny_benchmarks
from rudnn_conformance._performance.workloads.base import FLEX, PLAIN, SUBJECT, Workload
from rudnn_conformance._performance.workloads.series import blank_of, judged, plan_text
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.junit import Entry
from rudnn_conformance._reporting.recorded import entry_of, reported
from rudnn_conformance._reporting.run_options import RunOptions
from rudnn_conformance._reporting.text import name_of
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, Worker
from rudnn_conformance.history import HOST_SECONDS, Failure, Peer, Series

_WARMING_SHARE = 0.45  # of a time limit


def run_bench(patterns: Sequence[str], options: RunOptions, flex: bool | None, benchmark_json: Path | None) -> None:
    gpu = gpu_name(options.device)
    timed, counted = (benchmarks(), []) if gpu else (tiny_benchmarks(), counting.counted_workloads())
    target = target_of(torch.device(options.device)).name
    timed = [workload for workload in timed if workload.runs_on(target)]
    chosen = matching(patterns, by_name(timed + counted)).values()
    timed, counted = ([workload for workload in kind if workload in chosen] for kind in (timed, counted))
    run = BenchRun(timed, counted, bool(gpu) if flex is None else flex, options)
    selection = [*patterns, *([] if run.flex == bool(gpu) else ["--flex" if flex else "--no-flex"])]
    recorder = options.recorder("bench", selection, gpu=gpu)
    recorder.add(*run.planned())

    typer.echo(f"Running {len(chosen)} workloads {f'on {gpu}' if gpu else 'in the interpreter'}", err=True)
    with (
        reported(recorder, bench_report, options.junit, tests=run.tests),
        terminal.progress(len(chosen), "workloads") as advance,
    ):
        try:
            if gpu and options.workers > 1:
                run.warm_caches()
            for done, series in enumerate(run.results(), 1):
                recorder.add(series)
                advance(done, name_of(series))
        finally:
            if benchmark_json:
                write_benchmark_json(benchmark_json, run.samples, evidence_of(options.device))


@dataclass
class BenchRun:
    timed: list[Workload]
    counted: list[Workload]  # whose work the interpreter counts
    flex: bool
    options: RunOptions
    samples: dict[str, Samples] = field(default_factory=dict)  # of the workloads timed so far, by name

    def planned(self) -> list[Series]:
        """A series for each workload, the timed ones first."""
        return [*map(self._blank, self.timed), *map(counting.blank_series, self.counted)]

    def warm_caches(self) -> None:
        """Compile on many cores. Whatever goes wrong here will go wrong again, and be reported, when it is timed."""
        jobs = [(workload, SUBJECT) for workload in self.timed]
        jobs += [(workload, FLEX) for workload in self.timed if self.flex and FLEX in workload.peers()]
        now = time.monotonic()
        with Pool(self.options.workers, now + _WARMING_SHARE * (self.options.deadline - now)) as pool:
            list(pool.map(warm_caches, jobs))

    def results(self) -> Iterator[Series]:
        """The planned series in turn, until the deadline."""
        with closing(Worker(self.options.deadline)) as worker, suppress(OutOfTimeError):
            for workload in self.timed:
                if measurement := self._measure(worker, workload):
                    self.samples[workload.name] = measurement.samples
                    yield self._series(workload, measurement)
                else:
                    worker.close()  # a graph capture that ran out of memory may have left the process unusable
                    yield replace(self._blank(workload), reason="the GPU has too little free memory")
            for workload in self.counted:
                yield _count(worker, workload)

    def tests(self, results: Sequence[Series]) -> Iterator[Entry]:
        """For JUnit: a test for each contender of a timed workload, and one for each counted workload."""
        for workload, series in zip(self.timed + self.counted, results, strict=True):
            if workload in self.counted:
                yield entry_of(series, TEST_MODULE, f"test_counted_work[{workload.name}]")
                continue
            yield entry_of(series, TEST_MODULE, f"test_speed[{workload.name}-{SUBJECT}]")
            for name in peer_names(workload):
                if series.outcome == "passed":
                    why_not = series.peers[name].refusal or None
                else:
                    why_not = series.reason or "rudnn failed, so nothing was timed"
                yield Entry(TEST_MODULE, f"test_speed[{workload.name}-{name}]", skipped=why_not)

    def _measure(self, worker: Worker, workload: Workload) -> Measurement | None:
        """A peer that takes the process down is left out, and the workload is measured again."""
        left_out = {} if self.flex or FLEX not in workload.peers() else {FLEX: NOT_RUN}
        device, effort, seed = self.options.device, self.options.effort, self.options.seed
        while True:
            try:
                measurement = worker.call(measure, workload, device, list(left_out), effort, seed)
            except OutOfTimeError:
                raise
            except JobError as error:
                if error.stage == PLAIN or error.stage not in peer_names(workload):
                    return Measurement(failure=Failure("exception", str(error)))
                left_out[error.stage] = f"it broke the process: {error}"
            else:
                if measurement:
                    measurement.contenders |= {name: Peer(refusal=reason) for name, reason in left_out.items()}
                return measurement

    def _blank(self, workload: Workload) -> Series:
        evidence = evidence_of(self.options.device)
        return blank_of(workload, evidence, flops=workload.flops, bytes_moved=workload.bytes_moved)

    def _series(self, workload: Workload, measurement: Measurement) -> Series:
        peers = dict(measurement.contenders)
        subject = peers.pop(SUBJECT, Peer())
        replay = f"rudnn bench {workload.name} --device {self.options.device}"
        failures = (replace(measurement.failure, replay=replay),) if measurement.failure else ()
        measured = {"accuracy": subject.accuracy, "timing": subject.timing, "peak_bytes": subject.peak_bytes}
        series = judged(self._blank(workload), failures, cases=1, peers=peers, **measured)
        figures, notes = standing(workload, series)
        if measurement.host_seconds is not None:
            figures[HOST_SECONDS] = measurement.host_seconds
        notes |= {f"plan of {kernel}": plan_text(plan) for kernel, plan in measurement.plans.items()}
        return replace(series, figures=figures, notes=notes)


def _count(worker: Worker, workload: Workload) -> Series:
    try:
        return worker.call(counting.count_work, workload)
    except OutOfTimeError:
        raise
    except JobError as error:
        return judged(counting.blank_series(workload), [Failure("exception", str(error))])
