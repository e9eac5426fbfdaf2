"""Host time: the command that measures it without a GPU, and the replays that keep it short."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.bench.host.stand_in import stand_in_environment

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build")]


def test_replays_on_cuda_tensors(tmp_path):
    # Without torch's cache of memory, no two allocations have the same address.
    environment = os.environ | stand_in_environment(tmp_path) | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    folder = Path(__file__).parent
    line = [sys.executable, "-m", "pytest", "-q", "-o", f"pythonpath='{folder}'", folder / "on_stand_in.py"]
    result = subprocess.run(line, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_host_time_is_recorded_with_its_label_and_never_as_a_timing(command):
    result, run = command("bench", "--host", "--device", "cpu", "attention/forward")
    assert result.returncode == 0, result.stdout + result.stderr
    [series] = run.series
    assert (series.suite, series.evidence, series.timing, series.peers) == ("host time", "compiled", None, {})
    ours, theirs = series.figures["host seconds"], series.figures["peer's host seconds"]
    assert series.figures["host time / peer's"] == pytest.approx(ours / theirs)
    assert ours > 0
    assert "--host" in run.selection
    assert "H100" not in run.hardware
    for text in (result.stdout, series.notes["measured"]):
        assert "stand-in for CUDA" in text
        assert "nothing of GPU speed" in text


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(CannotRunError, match=r"needs .* a C compiler.*no-such-compiler"):
        stand_in_environment(tmp_path)
