"""A benchmark run: worker processes measure, pytest-benchmark keeps the statistics, and the record follows along."""

import dataclasses
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from rudnn_conformance._devices.choosing import evidence_of
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance import counting
from rudnn_conformance._performance.building import plan_text
from rudnn_conformance._performance.isolated_pytest import isolated_pytest
from rudnn_conformance._performance.measuring import Measurement, measure, peer_names, warm_caches
from rudnn_conformance._performance.series import blank_of, judged
from rudnn_conformance._performance.targets import NOT_RUN, standing
from rudnn_conformance._performance.workloads.base import FLEX, SUBJECT, Workload
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, Worker
from rudnn_conformance.history import Failure, Peer, Series, Timing

_WARMING_SHARE = 0.45  # of a time limit


@dataclass(eq=False)
class BenchRun:
    """Also the pytest plugin that hands itself to the tests of benchmarks.py."""

    workloads: list[Workload]
    counted: list[Workload]  # whose work the interpreter counts
    device: str
    record: Callable[[Series], None]
    flex: bool = True
    effort: int = 1
    seed: int = 0
    deadline: float = math.inf
    _measurements: dict[Workload, Measurement | None] = field(default_factory=dict)
    _problems: list[str] = field(default_factory=list)

    def planned(self) -> list[Series]:
        timed = [self._blank(workload) for workload in self.workloads]
        return timed + [counting.blank_series(workload) for workload in self.counted]

    def warm_caches(self, workers: int) -> None:
        """Compile on many cores. Whatever goes wrong here will go wrong again, and be reported, when it is timed."""
        jobs = [(workload, SUBJECT) for workload in self.workloads]
        jobs += [(workload, FLEX) for workload in self.workloads if self.flex and FLEX in workload.peers()]
        now = time.monotonic()
        with Pool(workers, now + _WARMING_SHARE * (self.deadline - now)) as pool:
            list(pool.map(warm_caches, jobs))

    def run(self, junit: Path | None, benchmark_json: Path | None) -> None:
        arguments = ["-p", "pytest_benchmark.plugin", "--benchmark-quiet"]
        # Nothing is stored there, but the default folder would be made in the user's own.
        arguments += [f"--benchmark-storage={tempfile.gettempdir()}"]
        arguments += [f"--benchmark-json={benchmark_json}"] if benchmark_json else []
        self._worker = Worker(self.deadline)
        try:
            isolated_pytest(Path(__file__).with_name("benchmarks.py"), arguments, self, junit)
        finally:
            self._worker.close()
        if self._problems:
            raise CannotRunError(f"the benchmarks themselves broke:\n{self._problems[0]}")

    def measurement(self, workload: Workload) -> Measurement | None:
        """None if there was no time or no memory for it."""
        if workload not in self._measurements:
            self._measurements[workload] = measurement = self._measure(workload)
            if measurement and measurement.failure:
                self._record(workload, measurement)
        return self._measurements[workload]

    def add_timing(self, workload: Workload, contender: str, statistics: Any) -> None:
        measurement = self._measurements[workload]
        assert measurement is not None
        timing = Timing(statistics.median, statistics.q1, statistics.q3, statistics.rounds)
        measurement.contenders[contender] = dataclasses.replace(measurement.contenders[contender], timing=timing)
        if all(measurement.contenders[name].timing for name in measurement.samples):
            self._record(workload, measurement)

    def count(self, workload: Workload) -> Series | None:
        try:
            series = self._worker.call(counting.count_work, workload)
        except OutOfTimeError:
            return None
        except JobError as error:
            series = judged(counting.blank_series(workload), [Failure("exception", str(error))])
        self.record(series)
        return series

    def _measure(self, workload: Workload) -> Measurement | None:
        """A peer that takes the process down is left out, and the workload is measured again."""
        left_out = {} if self.flex or FLEX not in workload.peers() else {FLEX: NOT_RUN}
        while True:
            try:
                measurement = self._worker.call(measure, workload, self.device, list(left_out), self.effort, self.seed)
            except OutOfTimeError:
                return None
            except JobError as error:
                if error.stage not in peer_names(workload) and "OutOfMemoryError" in str(error):
                    self.record(dataclasses.replace(self._blank(workload), reason="the GPU has too little free memory"))
                    return None
                if error.stage not in peer_names(workload):
                    return Measurement(failure=Failure("exception", str(error)))
                left_out[error.stage] = f"it broke the process: {error}"
            else:
                measurement.contenders |= {name: Peer(refusal=reason) for name, reason in left_out.items()}
                return measurement

    def _blank(self, workload: Workload) -> Series:
        return blank_of(workload, evidence_of(self.device), flops=workload.flops, bytes_moved=workload.bytes_moved)

    def _record(self, workload: Workload, measurement: Measurement) -> None:
        peers = dict(measurement.contenders)
        subject = peers.pop(SUBJECT, Peer())
        replay = f"rudnn bench {workload.name} --device {self.device}"
        failures = (dataclasses.replace(measurement.failure, replay=replay),) if measurement.failure else ()
        series = judged(
            self._blank(workload),
            failures,
            cases=1,
            accuracy=subject.accuracy,
            timing=subject.timing,
            peak_bytes=subject.peak_bytes,
            peers=peers,
        )
        figures, notes = standing(workload, series)
        notes |= {f"plan of {kernel}": plan_text(plan) for kernel, plan in measurement.plans.items()}
        self.record(dataclasses.replace(series, figures=figures, notes=notes))

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "contender" in metafunc.fixturenames:
            pairs = [(workload.name, name) for workload in self.workloads for name in (SUBJECT, *peer_names(workload))]
            metafunc.parametrize(("name", "contender"), pairs)
        else:
            metafunc.parametrize("name", [workload.name for workload in self.counted])

    @pytest.fixture
    def bench_run(self) -> "BenchRun":
        return self

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
            self._problems.append(report.longreprtext)
