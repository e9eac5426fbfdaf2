"""`rudnn bench`, in the interpreter."""

import json
import os
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

import rudnn
from rudnn_conformance._cli.app import app
from rudnn_conformance._performance.bench import timing
from rudnn_conformance._performance.bench.counting import EXCESS, count_work, counted_workloads
from rudnn_conformance._performance.bench.measuring import checked_call
from rudnn_conformance._performance.workloads import by_name, tiny_benchmarks
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance.history import read_run

TINY = by_name(tiny_benchmarks())
COUNTED = by_name(counted_workloads())


@pytest.mark.kernels
@pytest.mark.parametrize("name", TINY)
def test_every_kind_of_benchmark_passes_its_check_and_keeps_to_one_device(name, helper, monkeypatch):
    generator = torch.Generator()
    with monkeypatch.context() as patch, helper("pretend_gpu").PretendGpu():
        patch.setattr(torch, "Generator", lambda device=None: generator)
        tensors = WorkloadTensors(TINY[name], "cuda")
    monkeypatch.setattr(timing, "peak_bytes", lambda call, device: 0)
    monkeypatch.setattr(timing, "captured", lambda call: call)
    # The other functions are operators, within which the pretence ends and the kernels are interpreted.
    as_one_call = torch.overrides.wrap_torch_function(lambda q, k, v, **options: (q, k, v))
    monkeypatch.setattr(rudnn, "ring_attention", as_one_call(rudnn.ring_attention))
    with helper("pretend_gpu").PretendGpu():
        checked = checked_call(tensors, TINY[name].subject, is_subject=True)
    assert checked.failure is None
    assert checked.accuracy.bound_share > 0


@pytest.mark.parametrize("name", COUNTED)
def test_no_hidden_tile_is_computed_and_no_key_is_read_twice(name):
    assert count_work(COUNTED[name]).figures[EXCESS] == pytest.approx(1, abs=0.05)


def junit_outcomes(path):
    tests = ElementTree.parse(path).findall("testsuite/testcase")
    assert {test.get("classname") for test in tests} == {"rudnn_conformance._performance.benchmarks"}
    return {test.get("name"): test[0].tag if len(test) else "passed" for test in tests}


@pytest.mark.kernels
def test_the_record_holds_pytest_benchmarks_statistics_and_every_peer(command, tmp_path):
    flags = ("--device", "cpu", "--benchmark-json", "times.json", "--junit", "junit.xml")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --benchmark-disable\n")
    own_settings = os.environ | {"PYTEST_ADDOPTS": "--benchmark-skip", "PYTEST_XDIST_WORKER": "gw0"}
    result, run = command("bench", "attention/dense-causal-d64/128", "decode/dense*/2048", *flags, env=own_settings)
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
    speed = "test_speed[attention/dense-causal-d64/128-{}]".format
    assert stored[0]["fullname"] == f"rudnn_conformance/_performance/benchmarks.py::{speed('rudnn')}"
    assert junit_outcomes(tmp_path / "junit.xml") == {
        **dict.fromkeys(
            [speed("rudnn"), speed("flash"), "test_counted_work[attention_decode/dense-batch1/2048]"], "passed"
        ),
        **dict.fromkeys(map(speed, ["cudnn", "efficient", "flex"]), "skipped"),
    }
    assert {path.name for path in tmp_path.iterdir()} == {".rudnn", "pytest.ini", "times.json", "junit.xml"}


@pytest.fixture
def bench_faulty(helper, monkeypatch, tmp_path):
    """Runs the command on workloads with these faults, and gives its result, its series and its JUnit outcomes."""

    def run(faults, *flags):
        workloads = [helper("faulty_workloads").Faulty(fault=fault) for fault in faults]
        monkeypatch.setattr("rudnn_conformance._performance.bench.command.tiny_benchmarks", lambda: workloads)
        files = ["--history", str(tmp_path), "--junit", str(tmp_path / "junit.xml")]
        result = CliRunner().invoke(app, ["bench", "softmax", "--device", "cpu", *files, *flags])
        [record] = tmp_path.glob("*-bench-*.json")
        return result, read_run(record).series, junit_outcomes(tmp_path / "junit.xml")

    return run


def test_a_crash_or_a_wrong_result_costs_one_workload_or_one_peer(bench_faulty):
    result, (crashed, wrong, right), tests = bench_faulty(["crash", "wrong", "none"])
    assert result.exit_code == 1
    assert "FAILED: 2 failed, 1 passed" in result.output
    assert "rudnn bench softmax/wrong/64" in result.output
    assert "process died" in crashed.failures[0].message
    assert (wrong.failures[0].check, wrong.timing) == ("bound", None)
    assert "process died" in right.peers["dying"].refusal
    assert right.peers["refusing"].refusal == "no such head size"
    assert right.peers["sloppy"].accuracy.bound_share > 1 >= right.peers["fine"].accuracy.bound_share
    assert right.peers["copy"].timing.median > 0
    names = ["crash/64-rudnn", "wrong/64-rudnn", "wrong/64-fine", "none/64-rudnn", "none/64-dying"]
    outcomes = [tests[f"test_speed[softmax/{name}]"] for name in names]
    assert outcomes == ["failure", "failure", "skipped", "passed", "skipped"]


def test_a_workload_too_large_for_the_gpu_is_not_a_failure(bench_faulty):
    result, _, tests = bench_faulty(["large", "none"])
    assert result.exit_code == 2
    assert "INCOMPLETE: 1 not run, 1 passed (the GPU has too little free memory)" in result.output
    assert tests["test_speed[softmax/large/64-rudnn]"] == "skipped"


def test_an_error_that_only_speaks_of_memory_is_a_failure(bench_faulty):
    assert bench_faulty(["misleading"])[0].exit_code == 1


def test_what_the_time_limit_cuts_off_stays_not_run(bench_faulty, tmp_path):
    result, _, tests = bench_faulty(["none"], "--time-limit", "0", "--benchmark-json", str(tmp_path / "times.json"))
    assert result.exit_code == 2
    assert "INCOMPLETE: 1 not run (the run ended first)" in result.output
    assert "could not write" not in result.output
    assert list(tests.values()) == ["skipped"] * 6
