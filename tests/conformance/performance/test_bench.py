"""`rudnn bench`, in the interpreter."""

import json
import time

import pytest
import torch

from rudnn_conformance._performance.bench import timing
from rudnn_conformance._performance.workloads.tensors import Arena
from rudnn_conformance._performance.bench.run import BenchRun
from rudnn_conformance._performance.bench.counting import EXCESS, count_work, counted_workloads
from rudnn_conformance._performance.bench.report import bench_report
from rudnn_conformance._performance.workloads import by_name, tiny_benchmarks

TINY = by_name(tiny_benchmarks())
COUNTED = by_name(counted_workloads())


@pytest.mark.kernels
@pytest.mark.parametrize("name", TINY)
def test_every_kind_of_benchmark_passes_its_check_and_keeps_to_one_device(name, helper, monkeypatch):
    generator = torch.Generator()
    with monkeypatch.context() as patch, helper("pretend_gpu").PretendGpu():
        patch.setattr(torch, "Generator", lambda device=None: generator)
        arena = Arena(TINY[name], "cuda")
    monkeypatch.setattr(timing, "peak_bytes", lambda call, device: 0)
    monkeypatch.setattr(timing, "captured", lambda call: call)
    with helper("pretend_gpu").PretendGpu():
        entry = arena.enter(TINY[name].subject, is_subject=True)
    assert entry.failure is None
    assert entry.accuracy.bound_share > 0


@pytest.mark.parametrize("name", COUNTED)
def test_no_hidden_tile_is_computed_and_no_key_is_read_twice(name):
    assert count_work(COUNTED[name]).figures[EXCESS] == pytest.approx(1, abs=0.05)


@pytest.mark.kernels
def test_the_record_holds_pytest_benchmarks_statistics_and_every_peer(command, tmp_path):
    flags = ("--device", "cpu", "--benchmark-json", "times.json", "--junit", "junit.xml")
    result, run = command("bench", "attention/dense-causal-d64/128", "decode/dense*/2048", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "interpreter timings" in result.stdout
    assert "TFLOP" not in result.stdout
    timed, counted = run.series
    assert (timed.evidence, timed.outcome, counted.outcome) == ("interpreter", "passed", "passed")
    assert timed.accuracy.bound_share <= 1
    assert timed.peers["flash"].accuracy.rms > 0
    assert [name for name, peer in timed.peers.items() if peer.refusal] == ["cudnn", "efficient", "flex"]
    stored = json.loads((tmp_path / "times.json").read_text())["benchmarks"]
    medians = {each["params"]["contender"]: each["stats"]["median"] for each in stored}
    assert medians == pytest.approx({"rudnn": timed.timing.median, "flash": timed.peers["flash"].timing.median})
    assert "test_counted_work" in (tmp_path / "junit.xml").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {".rudnn", "times.json", "junit.xml"}


@pytest.fixture
def faulty(helper):
    return helper("faulty_workloads").Faulty


def test_a_crash_or_a_wrong_result_costs_one_workload_or_one_peer(faulty):
    results = []
    BenchRun([faulty(fault=fault) for fault in ("crash", "wrong", "none")], [], "cpu", results.append).run(None, None)
    crashed, wrong, right = results
    assert [series.outcome for series in results] == ["failed", "failed", "passed"]
    assert "process died" in crashed.failures[0].message
    assert (wrong.failures[0].check, wrong.timing) == ("bound", None)
    assert "process died" in right.peers["dying"].refusal
    assert right.peers["refusing"].refusal == "no such head size"
    assert right.peers["sloppy"].accuracy.bound_share > 1 >= right.peers["fine"].accuracy.bound_share
    assert right.peers["copy"].timing.median > 0
    assert "rudnn bench softmax/wrong/64" in bench_report(results)


def test_a_workload_too_large_for_the_gpu_is_not_a_failure(faulty):
    results = []
    BenchRun([faulty(fault="large")], [], "cpu", results.append).run(None, None)
    assert bench_report(results) == "INCOMPLETE: 1 not run (the GPU has too little free memory)"


def test_what_the_time_limit_cuts_off_stays_not_run(faulty):
    results = []
    run = BenchRun([faulty(fault="none")], [], "cpu", results.append, deadline=time.monotonic())
    run.run(None, None)
    assert not results
    assert bench_report(run.planned()) == "INCOMPLETE: 1 not run (the run ended first)"


@pytest.mark.skipif(torch.cuda.is_available(), reason="shows what happens without a GPU")
def test_tuning_without_a_gpu_is_refused(command):
    result, run = command("tune")
    assert (result.returncode, run) == (2, None)
    assert "needs a GPU" in result.stderr
