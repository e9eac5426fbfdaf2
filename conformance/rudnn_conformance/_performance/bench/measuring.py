"""Check and time one workload beside its peers. These are jobs for a worker process."""

import gc
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch
from pytest_benchmark.stats import Stats

from rudnn.runtime import Plan, recorded_plans
from rudnn_conformance._devices.conditions import pinned_tf32
from rudnn_conformance._performance.bench.contenders import CheckedCall, checked_call, copying_call, time_calls
from rudnn_conformance._performance.bench.timing import Samples
from rudnn_conformance._performance.workloads.base import COPY, FLEX, SUBJECT, Workload
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance._workers.pool import announce
from rudnn_conformance.history import Failure, Peer, Timing

_PATIENCE = {"cuda": 60.0, "cpu": 900.0}  # seconds for one contender, compiling included
_FLEX_SLOWNESS = 4


@dataclass
class Measurement:
    contenders: dict[str, Peer] = field(default_factory=dict)  # the subject too
    samples: Samples = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    failure: Failure | None = None


def peer_names(workload: Workload) -> list[str]:
    return [*workload.peers(), *[COPY] * (workload.bytes_moved is not None)]


def measure(workload: Workload, device: str, left_out: Collection[str], effort: int, seed: int) -> Measurement | None:
    """None if the GPU has too little memory for it. A wrong result is not timed."""
    with suppress(torch.OutOfMemoryError), tensors_for(workload, device) as tensors:
        with recorded_plans() as choices:
            subject = checked_call(tensors, workload.subject, is_subject=True)
        measurement = Measurement(plans={choice.kernel: choice.plan for choice in choices}, failure=subject.failure)
        ready = {SUBJECT: subject}
        if not subject.failure:
            for name in (name for name in peer_names(workload) if name not in left_out):
                peer = _peer_call(tensors, name)
                if isinstance(peer, str):
                    measurement.contenders[name] = Peer(refusal=peer)
                else:
                    ready[name] = peer
            begin("timing", device, effort)
            measurement.samples = time_calls(tensors, {name: each.call for name, each in ready.items()}, effort, seed)
        for name, each in ready.items():
            timing = None if subject.failure else _quartiles(measurement.samples[name])
            measurement.contenders[name] = Peer(timing, each.accuracy, each.peak_bytes)
        return measurement
    return None


def warm_caches(job: tuple[Workload, str]) -> None:
    """Run one contender once on the GPU, so that the timing process finds its kernels and launchers on disk."""
    workload, name = job
    with tensors_for(workload, "cuda") as tensors:
        begin(name, "cuda")
        tensors.prepare({SUBJECT: workload.subject, **workload.peers()}[name])()
    del tensors
    _release_memory("cuda")


def begin(stage: str, device: str, effort: int = 1) -> None:
    announce(stage, _PATIENCE[device] * effort * (_FLEX_SLOWNESS if stage == FLEX else 1))


@contextmanager
def tensors_for(workload: Workload, device: str) -> Iterator[WorkloadTensors]:
    begin(SUBJECT, device)
    _release_memory(device)
    with pinned_tf32(False), warnings.catch_warnings(action="ignore"):
        yield WorkloadTensors(workload, device)
        _wait_for(device)


def _quartiles(seconds: Sequence[float]) -> Timing:
    statistics = Stats()
    for sample in seconds:
        statistics.update(sample)
    return Timing(statistics.median, statistics.q1, statistics.q3, statistics.rounds)


def _peer_call(tensors: WorkloadTensors, name: str) -> CheckedCall | str:
    """The peer's call, or why it refuses. A fault on the device is raised instead: this process is then spent."""
    begin(name, tensors.device)
    with warnings.catch_warnings(record=True, action="always") as reasons:
        try:
            peers = tensors.workload.peers()
            ready = copying_call(tensors) if name == COPY else checked_call(tensors, peers[name], is_subject=False)
        except Exception as error:
            _wait_for(tensors.device)
            # SDPA gives its reasons as warnings, among which it also lists the backends that were switched off.
            texts = [str(reason.message).partition(" (Triggered")[0] for reason in reasons]
            useful = [text for text in texts if not text.endswith(("because:", "disabled."))]
            return " ".join([str(error).strip().partition("\n")[0] or repr(error), *useful])[:300]
    _wait_for(tensors.device)
    return ready


def _wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _release_memory(device: str) -> None:
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
