"""The CUDA clocks, against a simulated GPU whose queue runs behind the host as a real one does."""

import contextlib
import inspect
import math
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rudnn_conformance._performance.bench import timing


class SimulatedGpu:
    def __init__(self):
        self.host = self.device = 0.0
        self.log = []

    def enqueue(self, name, host_seconds, device_seconds):
        self.host += host_seconds
        self.device = max(self.device, self.host) + device_seconds
        self.log.append(name)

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


def test_contenders_take_turns_each_from_a_flushed_cache(gpu):
    samples = timing.device_seconds({name: gpu.kernel(name, 1e-5, 1e-4) for name in "abc"}, effort=1, seed=0)
    log = [name for name in gpu.log if name != "event"]
    timed = [position for position, name in enumerate(log) if name != "flush"][-3 * len(samples["a"]) :]
    assert {log[position - 1] for position in timed} == {"flush"}
    rounds = {"".join(log[position] for position in timed[start : start + 3]) for start in range(0, len(timed), 3)}
    assert rounds == {"abc", "acb", "bac", "bca", "cab", "cba"}


def test_host_time_leaves_out_the_time_of_the_device(gpu):
    samples = timing.host_seconds({"call": gpu.kernel("call", 30e-6, 5e-3)}, effort=1, seed=0)
    assert samples["call"] == pytest.approx([30e-6] * len(samples["call"]))


def test_a_graph_is_captured_after_a_warm_up_on_its_stream_and_only_replays_fill_its_results(monkeypatch):
    log, result, real_graph = [], torch.ones(3), torch.cuda.graph

    @contextlib.contextmanager
    def inside(name):
        log.append(f"enter {name}")
        yield
        log.append(f"leave {name}")

    def capture(*args, **keywords):
        inspect.signature(real_graph).bind(*args, **keywords)
        return inside("capture")

    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    graph.replay.side_effect = lambda: result.fill_(2)
    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    fakes = {"CUDAGraph": lambda: graph, "Stream": lambda: stream, "current_stream": mock.Mock(), "graph": capture}
    for name, fake in (fakes | {"stream": lambda _: inside("stream"), "synchronize": lambda: None}).items():
        monkeypatch.setattr(torch.cuda, name, fake)

    operand = torch.ones(1)
    replay = timing.captured(lambda operand=operand: log.append("call") or {"out": result})
    operand = weakref.ref(operand)
    assert operand() is not None, "the graph would read freed memory"
    assert log == ["enter stream", "call", "enter capture", "call", "leave capture", "leave stream"]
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
