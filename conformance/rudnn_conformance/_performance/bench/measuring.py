"""Check and time one workload beside its peers, in a worker process."""

import gc
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from pytest_benchmark.stats import Stats

from rudnn.runtime import Plan, recorded_plans
from rudnn_conformance._devices.conditions import pinned_tf32
from rudnn_conformance._devices.poison import poisoned_allocations
from rudnn_conformance._performance.bench import timing
from rudnn_conformance._performance.bench.timing import Samples, Timed
from rudnn_conformance._performance.workloads.base import COPY, FLEX, PLAIN, SUBJECT, Contender, Workload
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance._workers.pool import announce
from rudnn_conformance.history import Accuracy, Failure, Peer, Timing

_PATIENCE = {"cuda": 60.0, "cpu": 900.0}  # seconds for one contender, compiling included
_FLEX_SLOWNESS = 4


@dataclass
class Measurement:
    contenders: dict[str, Peer] = field(default_factory=dict)  # the subject too
    samples: Samples = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    failure: Failure | None = None
    host_seconds: float | None = None  # of the subject's eager call, where the samples are the device's


@dataclass(frozen=True)
class CheckedCall:
    """A contender's call, ready to be timed, and what its first run showed."""

    call: Timed
    peak_bytes: int
    accuracy: Accuracy | None = None
    failure: Failure | None = None  # how its result leaves the model's strict bound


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
                if name == PLAIN and (failure := _failure_of_plain(peer)):
                    return replace(measurement, failure=failure)
                if isinstance(peer, str):
                    measurement.contenders[name] = Peer(refusal=peer)
                else:
                    ready[name] = peer
            begin("timing", device, effort)
            measurement.samples = time_calls(tensors, {name: each.call for name, each in ready.items()}, effort, seed)
            if device == "cuda" and workload.clock != "host":
                eager = tensors.prepare(workload.subject) if workload.clock == "graph" else subject.call
                measurement.host_seconds = timing.brief_host_seconds(eager, min(measurement.samples[SUBJECT]))
        for name, each in ready.items():
            quartiles = None if subject.failure else _quartiles(measurement.samples[name])
            measurement.contenders[name] = Peer(quartiles, each.accuracy, each.peak_bytes)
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
    with pinned_tf32(False), warnings.catch_warnings(action="ignore"), workload.planned():
        yield WorkloadTensors(workload, device)
        _wait_for(device)


def checked_call(tensors: WorkloadTensors, contender: Contender, *, is_subject: bool) -> CheckedCall:
    """Run a contender and judge its result, which under a CUDA graph is that of a replay."""
    with poisoned_allocations() if is_subject else nullcontext():
        call = tensors.prepare(contender)
        torch.manual_seed(0)
        results = call(tensors.sampled_grad_out) if tensors.workload.backward else call()
    peak_bytes = timing.peak_bytes(call, tensors.device)
    timed = _as_timed(tensors, call)
    if timed is not call:
        results = timed()
    if is_subject or tensors.workload.is_repeatable:
        return CheckedCall(timed, peak_bytes, *tensors.judge(results))
    return CheckedCall(timed, peak_bytes)


def _copying_call(tensors: WorkloadTensors) -> CheckedCall:
    """A device copy that reads and writes as many bytes in all as the workload must move."""
    source = tensors.filled(torch.empty((tensors.workload.bytes_moved or 0) // 8, device=tensors.device))
    copy = partial(torch.empty_like(source).copy_, source)
    return CheckedCall(_as_timed(tensors, lambda: {"out": copy()}), 0)


def time_calls(tensors: WorkloadTensors, calls: dict[str, Timed], effort: int, seed: int) -> Samples:
    if tensors.device == "cpu":
        return timing.interpreter_seconds(calls, effort, seed)
    return (timing.host_seconds if tensors.workload.clock == "host" else timing.device_seconds)(calls, effort, seed)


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
            peers, own = tensors.workload.peers(), name == PLAIN
            ready = _copying_call(tensors) if name == COPY else checked_call(tensors, peers[name], is_subject=own)
        except Exception as error:
            _wait_for(tensors.device)
            # SDPA gives its reasons as warnings, among which it also lists the backends that were switched off.
            texts = [str(reason.message).partition(" (Triggered")[0] for reason in reasons]
            useful = [text for text in texts if not text.endswith(("because:", "disabled."))]
            return " ".join([str(error).strip().partition("\n")[0] or repr(error), *useful])[:300]
    _wait_for(tensors.device)
    return ready


def _failure_of_plain(peer: CheckedCall | str) -> Failure | None:
    """This peer is rudnn's own, so it may neither refuse nor leave the bound."""
    failure = Failure("exception", peer) if isinstance(peer, str) else peer.failure
    return failure and replace(failure, message=f"the plain kernel: {failure.message}")


def _wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _release_memory(device: str) -> None:
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def _as_timed(tensors: WorkloadTensors, call: Timed) -> Timed:
    return timing.captured(call) if tensors.workload.clock == "graph" and tensors.device == "cuda" else call
