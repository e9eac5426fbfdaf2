"""Check and time one workload beside its peers. These are jobs for a worker process."""

import gc
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from rudnn.runtime import Plan, recorded_plans
from rudnn_conformance._devices.conditions import pinned_tf32
from rudnn_conformance._performance.arena import Arena, Entry
from rudnn_conformance._performance.timing import Samples
from rudnn_conformance._performance.workloads.base import COPY, FLEX, SUBJECT, Workload
from rudnn_conformance._workers.pool import announce
from rudnn_conformance.history import Failure, Peer

_PATIENCE = {"cuda": 60.0, "cpu": 900.0}  # seconds for one contender, compiling included
_FLEX_SLOWNESS = 4


@dataclass
class Measurement:
    contenders: dict[str, Peer] = field(default_factory=dict)  # the subject too; their timings are added later
    samples: Samples = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    failure: Failure | None = None


def peer_names(workload: Workload) -> list[str]:
    return [*workload.peers(), *[COPY] * (workload.bytes_moved is not None)]


def measure(workload: Workload, device: str, left_out: Collection[str], effort: int, seed: int) -> Measurement:
    """A wrong result is not timed."""
    with arena_for(workload, device) as arena:
        with recorded_plans() as choices:
            subject = arena.enter(workload.subject, is_subject=True)
        measurement = Measurement(plans={choice.kernel: choice.plan for choice in choices}, failure=subject.failure)
        entries = {SUBJECT: subject}
        for name in peer_names(workload):
            if name not in left_out and not subject.failure:
                entry = _enter_peer(arena, name)
                if isinstance(entry, str):
                    measurement.contenders[name] = Peer(refusal=entry)
                else:
                    entries[name] = entry
        for name, entry in entries.items():
            measurement.contenders[name] = Peer(accuracy=entry.accuracy, peak_bytes=entry.peak_bytes)
        if not subject.failure:
            begin("timing", device, effort)
            measurement.samples = arena.time({name: entry.call for name, entry in entries.items()}, effort, seed)
    return measurement


def warm_caches(job: tuple[Workload, str]) -> None:
    """Run one contender once on the GPU, so that the timing process finds its kernels and launchers on disk."""
    workload, name = job
    with arena_for(workload, "cuda") as arena:
        begin(name, "cuda")
        arena.prepare({SUBJECT: workload.subject, **workload.peers()}[name])()
    del arena
    _release_memory("cuda")


def begin(stage: str, device: str, effort: int = 1) -> None:
    announce(stage, _PATIENCE[device] * effort * (_FLEX_SLOWNESS if stage == FLEX else 1))


@contextmanager
def arena_for(workload: Workload, device: str) -> Iterator[Arena]:
    begin(SUBJECT, device)
    _release_memory(device)
    with pinned_tf32(False), warnings.catch_warnings(action="ignore"):
        yield Arena(workload, device)
        _wait_for(device)


def _enter_peer(arena: Arena, name: str) -> Entry | str:
    """The peer's entry, or why it refuses. A fault on the device is raised instead: this process is then spent."""
    begin(name, arena.device)
    with warnings.catch_warnings(record=True, action="always") as reasons:
        try:
            entry = arena.enter_copy() if name == COPY else arena.enter(arena.workload.peers()[name], is_subject=False)
        except Exception as error:
            _wait_for(arena.device)
            # SDPA gives its reasons as warnings, among which it also lists the backends that were switched off.
            texts = [str(reason.message).partition(" (Triggered")[0] for reason in reasons]
            useful = [text for text in texts if not text.endswith(("because:", "disabled."))]
            return " ".join([str(error).strip().partition("\n")[0] or repr(error), *useful])[:300]
    _wait_for(arena.device)
    return entry


def _wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _release_memory(device: str) -> None:
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
