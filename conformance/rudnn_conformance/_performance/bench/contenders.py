"""Check each contender's call on a workload's tensors, and time the calls on that workload's clock."""

import contextlib
from dataclasses import dataclass
from functools import partial

import torch

from rudnn_conformance._devices.poison import poisoned_allocations
from rudnn_conformance._performance.bench import timing
from rudnn_conformance._performance.bench.timing import Samples, Timed
from rudnn_conformance._performance.workloads.base import Contender
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance.history import Accuracy, Failure


@dataclass(frozen=True)
class CheckedCall:
    """A contender's call, ready to be timed, and what its first run showed."""

    call: Timed
    peak_bytes: int
    accuracy: Accuracy | None = None
    failure: Failure | None = None  # how its result leaves the model's strict bound


def checked_call(tensors: WorkloadTensors, contender: Contender, *, is_subject: bool) -> CheckedCall:
    """Run a contender and judge its result, which under a CUDA graph is that of a replay."""
    with poisoned_allocations() if is_subject else contextlib.nullcontext():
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


def copying_call(tensors: WorkloadTensors) -> CheckedCall:
    """A device copy that reads and writes as many bytes in all as the workload must move."""
    source = tensors.filled(torch.empty((tensors.workload.bytes_moved or 0) // 8, device=tensors.device))
    copy = partial(torch.empty_like(source).copy_, source)
    return CheckedCall(_as_timed(tensors, lambda: {"out": copy()}), 0)


def time_calls(tensors: WorkloadTensors, calls: dict[str, Timed], effort: int, seed: int) -> Samples:
    if tensors.device == "cpu":
        return timing.interpreter_seconds(calls, effort, seed)
    return (timing.host_seconds if tensors.workload.clock == "host" else timing.device_seconds)(calls, effort, seed)


def _as_timed(tensors: WorkloadTensors, call: Timed) -> Timed:
    return timing.captured(call) if tensors.workload.clock == "graph" and tensors.device == "cuda" else call
