import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import rudnn

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Run an example as a script, and give its exit status and what it printed."""

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        status = 0
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().out

    return run_example


@pytest.mark.kernels
def test_a_kernel_written_from_the_components_conforms(run):
    status, printed = run("write_a_kernel.py")
    assert status == 0, printed
    assert "Tightest precision class met: strict" in printed


def test_real_inputs_stay_within_the_bound(run):
    status, printed = run("real_attention_inputs.py")
    shares = [float(line.split()[-1]) for line in printed.splitlines()[2:-1]]
    assert status == 0, printed
    assert len(shares) == 6 and all(0 < share <= 1 for share in shares)


def test_real_inputs_expose_a_wrong_kernel(run, monkeypatch):
    monkeypatch.setattr(rudnn, "attention", lambda q, k, v, causal: v)
    status, printed = run("real_attention_inputs.py", "Call me Ishmael.")
    assert status == 1
    assert "outside its bound" in printed


def test_a_hugging_face_model_continues_its_prompts(run):
    _, printed = run("run_a_hugging_face_model.py")
    assert printed.startswith("The president of the United States")


def test_a_split_sequence_trains_under_torchrun():
    loopback = ["--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *loopback]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = str(EXAMPLES / "train_on_a_split_sequence.py")
    done = subprocess.run([*command, script], capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 ranks, gradient: relative difference from one call" in done.stdout
