"""The driver behind `make gpu`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from rudnn_conformance._performance.make_gpu import gpu_run
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching, tiny_benchmarks

ROOT = Path(__file__).parents[4]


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
    now = [0.0]

    def run_command(command, seconds, log):
        assert 0 < float(command[command.index("--time-limit") + 1]) < seconds
        log.write(str(seconds))
        now[0] += used * seconds
        return 2

    monkeypatch.setattr(gpu_run, "run_command", run_command)
    monkeypatch.setattr(gpu_run.time, "monotonic", lambda: now[0])
    steps = gpu_run.steps_for(tune)
    results = gpu_run.run_steps(steps, [], gpu_run.SECONDS, log)
    assert all(float(results[step.title][1]) >= step.weight - 0.001 for step in steps)
    assert tune or float(results["check"][1]) >= gpu_run.least_share("check") - 0.001
    assert now[0] <= gpu_run.SECONDS + 0.001 < 600


@pytest.mark.parametrize(
    ("statuses", "status", "verdict"),
    [("00", 0, "PASSED: 2 of 2"), ("20", 2, "INCOMPLETE: 1 of 2"), ("12", 1, "FAILED: 0 of 2")],
)
def test_the_worst_step_decides_the_verdict(monkeypatch, tmp_path, statuses, status, verdict):
    (tmp_path / "step.py").write_text("import sys\nprint('ended with', sys.argv[1])\nsys.exit(int(sys.argv[1]))")
    monkeypatch.chdir(tmp_path)
    steps = [gpu_run.Step(f"step {number}", (code,), 1, "step") for number, code in enumerate(statuses)]
    monkeypatch.setattr(gpu_run, "steps_for", lambda tune: steps)
    monkeypatch.setattr(gpu_run.signal, "signal", lambda *_: None)
    app = typer.Typer()
    app.command()(gpu_run.main)
    result = CliRunner().invoke(app, ["--out", "results"])
    assert result.exit_code == status
    assert f"{verdict} steps passed" in result.output
    assert (tmp_path / "results/log.txt").read_text().count("ended with") == 2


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
