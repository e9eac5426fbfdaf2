"""Clocks and memory gauges. Contenders take turns in a shuffled order, so that a drifting GPU favours none."""

import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from rudnn_conformance._performance.workloads.base import Results

Timed = Callable[[], Results]
Samples = dict[str, list[float]]  # seconds per call, by contender

_SECONDS_PER_WORKLOAD = 0.3
_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 51
_MOST_FLUSHES = 64
_CALLS_PER_HOST_ROUND = 20  # few enough that the GPU's queue never fills and blocks the host
_BRIEF_HOST_ROUNDS, _DEVICE_SECONDS_PER_HOST_ROUND = 5, 0.005


def interpreter_seconds(calls: Mapping[str, Timed], effort: int, seed: int) -> Samples:
    samples: Samples = {name: [] for name in calls}
    for name in _turns(calls, 3 * effort, seed):
        samples[name].append(_seconds(calls[name], 1))
    return samples


def host_seconds(calls: Mapping[str, Timed], effort: int, seed: int, *, cpu_time: bool = False) -> Samples:
    """How long a call keeps Python busy, whatever the GPU does meanwhile. `cpu_time` leaves out every wait."""
    samples: Samples = {name: [] for name in calls}
    for name in _turns(calls, _MOST_ROUNDS * effort, seed):
        torch.cuda.synchronize()
        samples[name].append(_seconds(calls[name], _CALLS_PER_HOST_ROUND, cpu_time))
    return samples


def brief_host_seconds(call: Timed, on_device: float) -> float:
    """One call's `host_seconds`, from so few rounds that a call which takes `on_device` seconds there can afford it."""
    repeats = min(math.ceil(_DEVICE_SECONDS_PER_HOST_ROUND / on_device), _CALLS_PER_HOST_ROUND)
    rounds = []
    for _ in range(_BRIEF_HOST_ROUNDS):
        torch.cuda.synchronize()
        rounds.append(_seconds(call, repeats))
    return statistics.median(rounds)


def device_seconds(calls: Mapping[str, Timed], effort: int, seed: int) -> Samples:
    """The time between device events around each call, from a cold L2 cache."""
    # Reading evicts as well as writing does, and leaves no dirty lines for the timed kernel to write back.
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    flush = torch.zeros(max(5 * cache_bytes, 2**28), dtype=torch.uint8, device="cuda").view(torch.float32).sum
    flush_seconds = min(_probe(flush)[1] for _ in range(3))
    probes = {}
    for name in calls:
        with _settled(calls[name]) as call:
            probes[name] = min(_probe(call) for _ in range(2))
    # Flush for longer than the host needs to launch the call, or the GPU would idle between the events.
    flushes = {name: min(1 + math.ceil(2 * host / flush_seconds), _MOST_FLUSHES) for name, (host, _) in probes.items()}
    affordable = int(_SECONDS_PER_WORKLOAD / sum(device for _, device in probes.values()))
    rounds = effort * min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
    warm_up = rounds // 4

    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for name in _turns(calls, warm_up + rounds, seed):
        with _settled(calls[name]) as call:
            for _ in range(flushes[name]):
                flush()
            events[name].append(_between_events(call))
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) / 1e3 for start, end in pairs[warm_up:]] for name, pairs in events.items()}


@dataclass(frozen=True)
class UnderSetting:
    """A call that needs a setting, such as a plan. The first call after any change of one is slow on the host."""

    setting: Callable[[], AbstractContextManager[None]]
    call: Timed

    def __call__(self) -> Results:
        with self.setting():
            return self.call()


@contextmanager
def _settled(call: Timed) -> Iterator[Timed]:
    if isinstance(call, UnderSetting):
        with call.setting():
            call.call()
            yield call.call
    else:
        yield call


def captured(call: Timed) -> Timed:
    """The call as a CUDA graph. Its results hold NaN until the graph has written them."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    # Entered here too, since a capture that fails does not restore the stream.
    with torch.cuda.stream(side):
        call()  # libraries set up a workspace for each new stream, which a capture forbids
        with torch.cuda.graph(graph, stream=side):
            results = call()
    torch.cuda.synchronize()
    for result in results.values():
        result.fill_(math.nan)

    # The graph holds bare addresses, so the call must stay alive for the tensors that only it refers to.
    def replay(owner: Timed = call) -> Results:
        graph.replay()
        return results

    return replay


def peak_bytes(call: Timed, device: str) -> int:
    """The most memory that the call holds beyond its inputs and its results."""
    if device == "cuda":
        # Requested bytes, since the allocator may hand out a cached block that is megabytes too large.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        results = call()
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            results = call()
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        held = peak = 0
        for change in sorted(changes, key=lambda event: event.start_ns()):
            held += change.nbytes()
            peak = max(peak, held)
    return max(0, peak - sum(result.nbytes for result in results.values()))


def _turns(calls: Mapping[str, Timed], rounds: int, seed: int) -> Iterator[str]:
    shuffler = random.Random(seed)
    for _ in range(rounds):
        yield from shuffler.sample(list(calls), len(calls))


def _seconds(call: Timed, repeats: int, cpu_time: bool = False) -> float:
    clock = time.process_time if cpu_time else time.perf_counter
    started = clock()
    for _ in range(repeats):
        call()
    return (clock() - started) / repeats


def _between_events(call: Callable[[], object]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    return start, end


def _probe(call: Callable[[], object]) -> tuple[float, float]:
    """Rough seconds on the host and on the device, starting from an idle GPU."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    start, end = _between_events(call)
    host = time.perf_counter() - started
    torch.cuda.synchronize()
    return host, start.elapsed_time(end) / 1e3
