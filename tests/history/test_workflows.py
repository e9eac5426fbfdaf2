"""What actionlint cannot see in the workflows."""

import subprocess
from pathlib import Path

import yaml

from dashboard_tools.generated import write_run

GITHUB = Path(__file__).parents[2] / ".github"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.run(
        ["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout


def test_no_event_that_a_fork_can_cause_reaches_the_gpu_runner():
    workflows = [yaml.load(path.read_text(), yaml.BaseLoader) for path in GITHUB.glob("workflows/*.yml")]
    on_gpu = [
        workflow
        for workflow in workflows
        if any("uses" in job or "self-hosted" in job["runs-on"] for job in workflow["jobs"].values())
    ]
    events = {event for workflow in on_gpu for event in workflow["on"]}
    assert events == {"push", "schedule", "workflow_dispatch", "workflow_call"}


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
