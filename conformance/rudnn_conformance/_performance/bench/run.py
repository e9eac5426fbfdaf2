"""A benchmark run: a worker process measures one workload after another, and each gives a series."""

import dataclasses
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from rudnn_conformance._devices.choosing import evidence_of
from rudnn_conformance._performance.bench import counting
from rudnn_conformance._performance.bench.measuring import Measurement, measure, peer_names, warm_caches
from rudnn_conformance._performance.bench.targets import NOT_RUN, standing
from rudnn_conformance._performance.bench.timing import Samples
from rudnn_conformance._performance.workloads.base import FLEX, SUBJECT, Workload
from rudnn_conformance._performance.workloads.series import blank_of, judged, plan_text
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, Worker
from rudnn_conformance.history import Failure, Peer, Series

_WARMING_SHARE = 0.45  # of a time limit


@dataclass
class BenchRun:
    timed: list[Workload]
    counted: list[Workload]  # whose work the interpreter counts
    device: str
    flex: bool = True
    effort: int = 1
    seed: int = 0
    deadline: float = math.inf
    samples: dict[str, Samples] = field(default_factory=dict)  # of the workloads timed so far, by name

    def planned(self) -> list[Series]:
        """A series for each workload, the timed ones first."""
        return [*map(self._blank, self.timed), *map(counting.blank_series, self.counted)]

    def warm_caches(self, workers: int) -> None:
        """Compile on many cores. Whatever goes wrong here will go wrong again, and be reported, when it is timed."""
        jobs = [(workload, SUBJECT) for workload in self.timed]
        jobs += [(workload, FLEX) for workload in self.timed if self.flex and FLEX in workload.peers()]
        now = time.monotonic()
        with Pool(workers, now + _WARMING_SHARE * (self.deadline - now)) as pool:
            list(pool.map(warm_caches, jobs))

    def results(self) -> Iterator[Series]:
        """The planned series in turn, until the deadline."""
        with closing(Worker(self.deadline)) as worker, suppress(OutOfTimeError):
            for workload in self.timed:
                if measurement := self._measure(worker, workload):
                    self.samples[workload.name] = measurement.samples
                    yield self._series(workload, measurement)
                else:
                    worker.close()  # a graph capture that ran out of memory may have left the process unusable
                    yield dataclasses.replace(self._blank(workload), reason="the GPU has too little free memory")
            for workload in self.counted:
                yield _count(worker, workload)

    def _measure(self, worker: Worker, workload: Workload) -> Measurement | None:
        """A peer that takes the process down is left out, and the workload is measured again."""
        left_out = {} if self.flex or FLEX not in workload.peers() else {FLEX: NOT_RUN}
        while True:
            try:
                measurement = worker.call(measure, workload, self.device, list(left_out), self.effort, self.seed)
            except OutOfTimeError:
                raise
            except JobError as error:
                if error.stage not in peer_names(workload):
                    return Measurement(failure=Failure("exception", str(error)))
                left_out[error.stage] = f"it broke the process: {error}"
            else:
                if measurement:
                    measurement.contenders |= {name: Peer(refusal=reason) for name, reason in left_out.items()}
                return measurement

    def _blank(self, workload: Workload) -> Series:
        return blank_of(workload, evidence_of(self.device), flops=workload.flops, bytes_moved=workload.bytes_moved)

    def _series(self, workload: Workload, measurement: Measurement) -> Series:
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
        return dataclasses.replace(series, figures=figures, notes=notes)


def _count(worker: Worker, workload: Workload) -> Series:
    try:
        return worker.call(counting.count_work, workload)
    except OutOfTimeError:
        raise
    except JobError as error:
        return judged(counting.blank_series(workload), [Failure("exception", str(error))])
