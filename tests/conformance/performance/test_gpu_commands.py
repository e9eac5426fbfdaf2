"""The branches of `rudnn bench` and `rudnn tune` that only a GPU takes, on a pretend one with a made-up clock."""

import dataclasses
import json
import threading
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # first, since it cannot be imported while torch.Generator is replaced
from typer.testing import CliRunner

from rudnn.runtime import TARGETS, recorded_plans, targets
from rudnn.runtime.tuned import reload_table
from rudnn_conformance._cli.app import app
from rudnn_conformance._performance import workloads
from rudnn_conformance._performance.bench import command as bench_command
from rudnn_conformance._performance.bench import timing
from rudnn_conformance._performance.tune import search
from rudnn_conformance._workers import pool as workers
from rudnn_conformance.history import read_run


@pytest.fixture
def run_on_pretend_gpu(helper, monkeypatch, tmp_path):
    one_at_a_time, generator = threading.Lock(), torch.Generator()
    gpu = SimpleNamespace(compiled=set(), compiled_by_timer=set(), is_timing=False, host_seconds=6e-6)

    def call(worker, function, *arguments):
        """A kernel is compiled by the first job that launches it."""
        with one_at_a_time, helper("pretend_gpu").PretendGpu(), recorded_plans() as choices:
            gpu.is_timing = False
            result = function(*arguments)
            new = {(choice.kernel, choice.plan) for choice in choices} - gpu.compiled
            (gpu.compiled_by_timer if gpu.is_timing else gpu.compiled).update(new)
            return result

    def device_seconds(calls, effort, seed):
        """A peer takes 10 µs; rudnn 8 µs, or 4 with a tile of 256 columns."""
        samples, gpu.is_timing = {}, True
        for name, timed in calls.items():
            with recorded_plans() as choices:
                timed()
            samples[name] = [(4e-6 if choices[0].plan.cols == 256 else 8e-6) if choices else 10e-6] * 9
        return samples

    memory = {"requested_bytes.all.current": 2**30, "requested_bytes.all.peak": 2**30 + 2**21}
    answers = {"is_available": True, "get_device_name": "Pretend H100", "memory_stats": memory}
    for name in (*answers, "synchronize", "empty_cache", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers.get(name))
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator)
    monkeypatch.setattr(targets, "_gpu_target", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(timing, "device_seconds", device_seconds)
    monkeypatch.setattr(timing, "brief_host_seconds", lambda call, on_device: call() and gpu.host_seconds)
    monkeypatch.setattr(workers.Worker, "call", call)
    softmax = workloads.by_name(workloads.benchmarks())["softmax/rows/4096"]
    small = dataclasses.replace(softmax, rows=2, length=512)
    for command in ("bench", "tune"):
        monkeypatch.setattr(f"rudnn_conformance._performance.{command}.command.benchmarks", lambda: [small])
    monkeypatch.setenv("RUDNN_PLANS", str(tmp_path / "plans.json"))
    reload_table()

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, [*arguments, "--device", "cuda", "-n", "2", "--history", str(tmp_path / "h")])
        assert result.exit_code == status, result.output
        return result.output, read_run(max((tmp_path / "h").iterdir())), gpu

    yield run
    reload_table()


def test_bench_shows_host_time_and_says_where_the_host_is_the_limit(run_on_pretend_gpu):
    output, run, gpu = run_on_pretend_gpu("bench")
    assert run.series[0].figures["host seconds"] == 6e-6
    assert "6 µs" in output
    assert "the host is the limit" not in output
    gpu.host_seconds = 20e-6
    assert "the host is the limit: outside a CUDA graph, a call takes 2.5× the" in run_on_pretend_gpu("bench")[0]


def test_bench_compiles_first_and_shows_rates_and_targets(run_on_pretend_gpu):
    output, run, gpu = run_on_pretend_gpu("bench")
    [series] = run.series
    assert gpu.compiled and not gpu.compiled_by_timer
    assert (run.hardware, series.evidence, series.timing.median) == ("Pretend H100", "gpu", 8e-6)
    assert series.peak_bytes == 2**21 - 2 * 512 * 2
    shares = {"share of first target": 1.25, "share of goal": 1.25 / 0.9}
    assert series.figures == pytest.approx(shares | {"host seconds": 6e-6})
    assert all(text in output for text in ("GB/s", "first target: 1× torch: met at 1.25×", "1 of 1 met"))


@pytest.mark.parametrize(("target", "is_listed"), [("sm_90", True), ("sm_80", False)])
def test_bench_has_the_hopper_workloads_only_on_hopper(run_on_pretend_gpu, monkeypatch, target, is_listed):
    monkeypatch.setattr(bench_command, "benchmarks", workloads.benchmarks)
    monkeypatch.setattr(targets, "_gpu_target", lambda device: TARGETS[target])
    monkeypatch.setattr(bench_command.BenchRun, "warm_caches", lambda run: None)
    monkeypatch.setattr(bench_command.BenchRun, "results", lambda run: iter(()))
    _, run, _ = run_on_pretend_gpu("bench", status=2)
    assert any(series.case.startswith("hopper") for series in run.series) == is_listed


def test_tune_records_its_gain_and_writes_the_table(run_on_pretend_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "neighbours", lambda plan: [dataclasses.replace(plan, cols=plan.cols // 2)])
    output, run, _ = run_on_pretend_gpu("tune")
    assert run.series[0].figures == {"speed-up": 2}
    assert "1 faster plan" in output and "PASSED: 1 passed" in output
    assert [plan["cols"] for plan in json.loads((tmp_path / "plans.json").read_text())["plans"].values()] == [256]


def test_an_interrupted_tune_keeps_its_gains_but_does_not_pass(run_on_pretend_gpu, monkeypatch, tmp_path):
    def neighbours(plan):
        if plan.cols == 256:
            raise KeyboardInterrupt
        return [dataclasses.replace(plan, cols=256)]

    monkeypatch.setattr(search, "neighbours", neighbours)
    output, run, _ = run_on_pretend_gpu("tune", status=2)
    assert "INCOMPLETE: 1 passed" in output and not run.finished
    assert json.loads((tmp_path / "plans.json").read_text())["plans"]
