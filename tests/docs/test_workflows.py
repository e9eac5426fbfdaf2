"""What actionlint cannot see in the workflows."""

import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis.database import DirectoryBasedExampleDatabase

from dashboard_tools.generated import write_run
from rudnn_conformance.history.analysis import load_history

GITHUB = Path(__file__).parents[2] / ".github"
WORKFLOWS = {path.stem: yaml.load(path.read_text(), yaml.BaseLoader) for path in GITHUB.glob("workflows/*.yml")}
JOBS = {f"{file}/{name}": job for file, workflow in WORKFLOWS.items() for name, job in workflow["jobs"].items()}
GPU_JOBS = [name for name, job in JOBS.items() if "self-hosted" in job.get("runs-on", "")]


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run(
        ["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout


def test_no_event_that_a_fork_can_cause_reaches_the_gpu_runner():
    on_gpu = [
        workflow
        for workflow in WORKFLOWS.values()
        if any("uses" in job or "self-hosted" in job["runs-on"] for job in workflow["jobs"].values())
    ]
    events = {event for workflow in on_gpu for event in workflow["on"]}
    assert events == {"push", "schedule", "workflow_dispatch", "workflow_call"}


def conditions(job):
    """All of these must hold for the job to run."""
    assert "||" not in job["if"]
    return [part.strip() for part in job["if"].strip("${} ").split("&&")]


def commands(job):
    return "\n".join(step.get("run", "") for step in job["steps"])


def test_without_a_gpu_runner_nothing_queues_and_no_job_turns_its_workflows_green():
    assert sorted(GPU_JOBS) == ["gpu/measure", "nightly/sanitizer"]
    for name, job in JOBS.items():
        if name in GPU_JOBS:
            assert "vars.GPU_RUNNER == 'true'" in conditions(job)
        elif not name.startswith("cpu/") and job.get("uses") != "./.github/workflows/gpu.yml":
            assert "needs.measure.result != 'skipped'" in conditions(job)


@pytest.mark.parametrize("name", GPU_JOBS)
def test_tritons_cache_does_not_outlive_a_job_on_the_gpu_runner(name):
    before_compiling = commands(JOBS[name]).partition("rudnn check")[0]
    assert 'echo "TRITON_CACHE_DIR=$RUNNER_TEMP/triton" >> "$GITHUB_ENV"' in before_compiling


def test_every_push_gets_an_emulated_check_with_time_for_a_cold_run():
    job = JOBS["cpu/emulated"]
    assert "push" in WORKFLOWS["cpu"]["on"] and "if" not in job
    assert 'make check ARGS="--device sm_90"' in commands(job)
    assert int(job["timeout-minutes"]) >= 45


def test_records_pile_up_on_the_history_branch(tmp_path):
    git(tmp_path, "init", "--bare", "origin")
    kept = []
    for number in range(2):
        clone = tmp_path / f"clone {number}"
        git(tmp_path, "clone", "origin", clone)
        (clone / "kernel.py").touch()
        git(clone, "add", ".")
        git(clone, "commit", "-m", "Add a kernel")
        kept.append(write_run(tmp_path / f"records {number}", number, []))
        subprocess.run([GITHUB / "keep-records.sh", kept[-1].parent], cwd=clone, check=True, capture_output=True)
        assert git(clone, "status", "--porcelain") == ""
    assert git(tmp_path / "origin", "ls-tree", "--name-only", "rudnn-history").split() == [path.name for path in kept]


def test_the_nightly_examples_reach_the_next_night_and_are_not_taken_for_records(tmp_path):
    git(tmp_path, "init", "--bare", "origin")
    [restore] = [step["run"] for step in JOBS["gpu/measure"]["steps"] if "Restore" in step.get("name", "")]
    assert "--history .rudnn/results/records" in commands(JOBS["gpu/measure"]).partition("rudnn check")[2]

    def job(number, *, nightly=True, failing=()):
        """The examples that the job starts with. It leaves those that are `failing`."""
        clone = tmp_path / f"clone {number}"
        records = clone / ".rudnn/results/records"
        git(tmp_path, "clone", "origin", clone)
        git(clone, "commit", "--allow-empty", "-m", "Change a kernel")
        found = set()
        if nightly:
            subprocess.run(["bash", "-eo", "pipefail", "-c", restore], cwd=clone, check=True, capture_output=True)
            database = DirectoryBasedExampleDatabase(records / "examples")
            found = set(database.fetch(b"suite"))
            for example in found - set(failing):
                database.delete(b"suite", example)
            for example in failing:
                database.save(b"suite", example)
        write_run(records, number, [])
        subprocess.run([GITHUB / "keep-records.sh", records], cwd=clone, check=True, capture_output=True)
        return found

    assert job(0) == job(1, failing=[b"fixed later", b"lasting"]) == job(2, nightly=False) == set()
    assert job(3, failing=[b"lasting"]) == {b"fixed later", b"lasting"}
    assert job(4, failing=[b"lasting"]) == {b"lasting"}
    git(tmp_path, "clone", "--branch", "rudnn-history", "origin", "history")
    history = load_history([tmp_path / "history"])
    assert (len(history.runs), history.warnings) == (5, [])
