"""Below sm_80, rudnn's kernels are refused before any work starts."""

import json
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import rudnn
from rudnn.runtime import target_of, targets
from rudnn_conformance._check import command
from rudnn_conformance._cli.app import app

REFUSAL = "need an NVIDIA GPU of sm_80 .Ampere. or later, and this one is sm_75"


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    facts = SimpleNamespace(
        major=7, minor=5, shared_memory_per_block_optin=65_536, multi_processor_count=40, L2_cache_size=4 << 20
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(targets, "_gpu_target", targets._gpu_target.__wrapped__)
    monkeypatch.chdir(tmp_path)
    return facts


def test_ampere_is_the_oldest(gpu):
    gpu.major, gpu.minor = 8, 0
    assert target_of(torch.device("cuda")).name == "sm_80"


def test_a_launch_is_refused_even_without_a_planner(gpu, helper):
    with helper("pretend_gpu").PretendGpu(), pytest.raises(RuntimeError, match=REFUSAL):
        rudnn.runtime.launch(None, (1,), rudnn.runtime.Plan(16, 16), torch.ones(4, device="cuda"))


@pytest.mark.parametrize("arguments", ["check", "bench", "tune", "faults", "replay case.json"])
def test_commands_refuse_before_they_record_anything(gpu, arguments, tmp_path):
    case = {"suite": "softmax", "precision": "strict", "case": {"seed": 0, "dtype": "float32"}}
    (tmp_path / "case.json").write_text(json.dumps({"format": "rudnn-case", "version": 1, "generator": 1} | case))
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert result.output.endswith("and this one is sm_75; --device cpu needs no GPU\n")
    assert not (tmp_path / ".rudnn").exists()


@pytest.mark.parametrize(
    ("arguments", "device"), [(["--softmax", "torch:softmax"], "cuda"), (["softmax", "--device", "cpu"], "cpu")]
)
def test_what_runs_no_kernel_of_rudnn_there_goes_ahead(gpu, monkeypatch, arguments, device):
    devices = []
    monkeypatch.setattr(command, "run_job", lambda job, settings, *_: devices.append(settings.device) or 0)
    assert CliRunner().invoke(app, ["check", *arguments]).exit_code == 0
    assert devices == [device]
