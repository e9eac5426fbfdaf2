"""The CUDA clocks, against a simulated GPU whose queue runs behind the host as a real one does."""

import contextlib
import inspect
import itertools
import math
import statistics
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rudnn_conformance._performance.bench import timing


class SimulatedGpu:
    def __init__(self):
        self.host = self.device = 0.0
        self.cached = set()  # the kernels whose data is in the L2 cache
        self.warm_gain = 1  # how many times faster they then are

    def enqueue(self, name, host_seconds, device_seconds):
        self.host += host_seconds
        self.device = max(self.device, self.host) + device_seconds / (self.warm_gain if name in self.cached else 1)
        self.cached = set() if name == "flush" else self.cached | {name}

    def kernel(self, name, host_seconds, device_seconds):
        return lambda: self.enqueue(name, host_seconds, device_seconds)

    def synchronize(self):
        self.host = max(self.host, self.device)

    def event(self, *, enable_timing):
        event = SimpleNamespace()

        def record():
            self.enqueue("event", 2e-6, 0)
            event.at = self.device

        def elapsed_time(end):
            assert enable_timing and end.at <= self.host, "the event has not happened yet"
            return (end.at - event.at) * 1e3

        event.record, event.elapsed_time = record, elapsed_time
        return event


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()

    def flush_buffer(size, dtype, device):
        assert device == "cuda" and size * dtype.itemsize >= 4 * 50 * 2**20
        return SimpleNamespace(view=lambda dtype: SimpleNamespace(sum=gpu.kernel("flush", 15e-6, 90e-6)))

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host))
    monkeypatch.setattr(torch, "zeros", flush_buffer)
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=50 * 2**20))
    return gpu


@pytest.mark.parametrize("host_seconds", [5e-6, 100e-6, 1500e-6])
def test_device_time_leaves_out_the_time_of_launching(gpu, host_seconds):
    calls = {"short": gpu.kernel("short", host_seconds, 20e-6), "long": gpu.kernel("long", 10e-6, 30e-3)}
    samples = timing.device_seconds(calls, effort=1, seed=0)
    assert samples == {"short": pytest.approx([20e-6] * 9), "long": pytest.approx([30e-3] * 9)}


def test_device_time_leaves_out_the_slow_first_call_under_a_setting(gpu):
    host_seconds = []

    @contextlib.contextmanager
    def setting():
        host_seconds[:] = [30e-6] * 9 + [20e-3]
        yield

    call = timing.UnderSetting(setting, lambda: gpu.enqueue("call", host_seconds.pop(), 20e-6))
    assert timing.device_seconds({"call": call}, effort=1, seed=0) == {"call": pytest.approx([20e-6] * 51)}


def test_no_contender_gains_from_a_warm_cache_or_from_its_place_in_a_round(gpu):
    gpu.warm_gain = 2
    places = itertools.cycle([1, 2, 3])  # the GPU heats up in each round, and the last call takes thrice the first
    calls = {name: lambda name=name: gpu.enqueue(name, 1e-5, 1e-4 * next(places)) for name in "abc"}
    for seconds in timing.device_seconds(calls, effort=1, seed=0).values():
        assert (min(seconds), statistics.median(seconds), max(seconds)) == pytest.approx((1e-4, 2e-4, 3e-4))


def test_host_time_leaves_out_the_time_of_the_device(gpu):
    samples = timing.host_seconds({"call": gpu.kernel("call", 30e-6, 5e-3)}, effort=1, seed=0)
    assert samples["call"] == pytest.approx([30e-6] * len(samples["call"]))
    assert timing.brief_host_seconds(gpu.kernel("call", 30e-6, 5e-3), on_device=5e-3) == pytest.approx(30e-6)


class SimulatedGraphs:
    """As CUDA's: a capture records the work on its own stream without doing it, and cannot set up a workspace."""

    def __init__(self):
        self.current, self.capturing, self.has_workspace, self.recorded = "default", None, [], []

    def launch(self, work):
        if self.current not in self.has_workspace:
            assert self.capturing is None, "a workspace cannot be set up during a capture"
            self.has_workspace.append(self.current)
        return self.recorded.append(work) if self.current is self.capturing else work()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextlib.contextmanager
    def graph(self, *arguments, signature=inspect.signature(torch.cuda.graph), **keywords):  # noqa: B008
        self.capturing = signature.bind(*arguments, **keywords).arguments.get("stream") or object()
        with self.stream(self.capturing):
            yield
        self.capturing = None


def test_a_graphs_results_come_from_its_replays_alone_and_its_operands_stay_alive(monkeypatch):
    cuda, result, operand = SimulatedGraphs(), torch.ones(3), torch.ones(1)
    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    graph.replay.side_effect = lambda: [work() for work in cuda.recorded]
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    fakes = {"CUDAGraph": lambda: graph, "Stream": lambda: stream, "current_stream": lambda: cuda.current}
    for name, fake in (fakes | {"graph": cuda.graph, "stream": cuda.stream, "synchronize": lambda: None}).items():
        monkeypatch.setattr(torch.cuda, name, fake)

    def call(operand=operand):
        cuda.launch(lambda: result.fill_(2))
        return {"out": result}

    replay, alive = timing.captured(call), weakref.ref(operand)
    del call, operand
    assert alive() is not None, "the graph would read freed memory"
    assert all(map(math.isnan, result.tolist()))
    assert replay()["out"].tolist() == [2, 2, 2]


def test_peak_memory_counts_temporaries_but_neither_inputs_nor_results():
    given = torch.ones(1000)

    def call():
        scratch = torch.empty(50_000, dtype=torch.uint8)
        out = given.clone()
        del scratch
        return {"out": out}

    assert timing.peak_bytes(call, "cpu") == 50_000
    assert timing.peak_bytes(lambda: {"out": given.clone()}, "cpu") == 0
