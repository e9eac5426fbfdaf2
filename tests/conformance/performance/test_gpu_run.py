"""The driver behind `make gpu`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from rudnn_conformance._performance.make_gpu import gpu_run
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching, tiny_benchmarks

ROOT = Path(__file__).parents[3]


@pytest.fixture
def log(tmp_path):
    with (tmp_path / "log.txt").open("a+") as log:
        yield log


def test_a_step_that_ignores_the_request_to_stop_is_ended_with_its_children(log, monkeypatch):
    monkeypatch.setattr(gpu_run, "_WIND_DOWN", 1.5)
    assert gpu_run.run_command(["sh", "-c", "trap '' TERM; sleep 600 & echo $!; wait"], 1.5, log) == 2
    log.seek(0)
    status = Path(f"/proc/{int(log.read())}/status")
    for _ in range(100):
        if not status.exists() or "zombie" in status.read_text():
            return
        time.sleep(0.1)
    pytest.fail("the step's child is still running")


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 1", 1), ("exit 2", 2), ("kill -KILL $$", 2)])
def test_a_crashed_step_is_incomplete_and_not_a_verdict(log, script, status):
    assert gpu_run.run_command(["sh", "-c", script], 60, log) == status


@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize("used", [0.1, 1.0])
def test_all_steps_run_within_the_limit_whatever_became_of_the_earlier_ones(log, monkeypatch, tune, used):
    now, commands = [0.0], []

    def run_command(command, seconds, log):
        commands.append(command[3] if command[2] == "rudnn_conformance" else command[2].rpartition(".")[2])
        assert 0 < float(command[command.index("--time-limit") + 1]) < seconds
        assert command[3] != "check" or seconds >= gpu_run.least_share("check") - 0.001
        now[0] += used * seconds
        return 2

    monkeypatch.setattr(gpu_run, "run_command", run_command)
    monkeypatch.setattr(gpu_run.time, "monotonic", lambda: now[0])
    gpu_run.run_steps(gpu_run.steps_for(tune), [], gpu_run.SECONDS, log)
    assert commands == (["bench", "tune", "bench"] if tune else ["bench", "check", "agreement", "bench"])
    assert now[0] <= gpu_run.SECONDS + 0.001 < 600


def test_the_last_step_times_every_workload_whose_target_names_flex_attention():
    patterns = gpu_run.steps_for(tune=False)[-1].arguments[3:]
    naming_it = {
        workload.name
        for workload in benchmarks()
        if ("flex",) in [target.peers for target in (*workload.first_targets, *workload.goals)]
    }
    assert naming_it and naming_it <= set(matching(patterns, by_name(benchmarks())))
    assert matching(patterns, by_name(tiny_benchmarks()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="shows what happens without a GPU")
def test_a_runner_that_lost_its_gpu_does_not_turn_green(tmp_path):
    command = ["make", "gpu", f"OUT={tmp_path}", f"PYTHON={sys.executable}", "ARGS="]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"MAKEFLAGS": ""})
    assert result.returncode == 2
    assert "finds no GPU" in result.stdout
    assert not list(tmp_path.glob("*.json"))
