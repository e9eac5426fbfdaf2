"""The RMSNorm example: its kernel passes, and each fault that is seeded into its text is caught."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from rudnn_conformance import check

pytestmark = pytest.mark.kernels
EXAMPLE = Path(__file__).parents[2] / "examples" / "check_a_new_operation.py"
FAULTS = {
    "eps is left out": ("/ width + eps)", "/ width)"),
    "eps is added after the root": (
        "tl.rsqrt(tl.sum(squares) / width + eps)",
        "1 / (tl.sqrt(tl.sum(squares) / width) + eps)",
    ),
    "the mean is over whole tiles": ("tl.sum(squares) / width", "tl.sum(squares) / (tl.cdiv(width, TILE) * TILE)"),
    "the mean is over one element too few": ("tl.sum(squares) / width", "tl.sum(squares) / tl.maximum(width - 1, 1)"),
    "only the last tile is summed": ("squares += values", "squares = values"),
    "the squares are taken in the input's type": ("0.0).to(tl.float32)\n        squares", "0.0)\n        squares"),
    "the padding is not zero": ("0.0).to(tl.float32)\n        squares", "1.0).to(tl.float32)\n        squares"),
    "the scale is rounded to the input's type": ("(tl.float32) * scale", "(tl.float32) * scale.to(x.dtype.element_ty)"),
    "the input is taken as contiguous": ("*x.stride(),", "x.shape[1], 1,"),
    "every tile takes the first weights": ("weight + cols,", "weight + cols % TILE,"),
    "the last column is not stored": ("0.0), cols < width)", "0.0), cols < width - 1)"),
    "the store has no mask": ("0.0), cols < width)", "0.0))"),
}


@pytest.fixture
def example(tmp_path, monkeypatch):
    def load(old="", new=""):
        text = EXAMPLE.read_text()
        assert not old or text.count(old) == 1
        (path := tmp_path / "edited_example.py").write_text(text.replace(old, new))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def test_it_is_short_and_uses_public_names_only():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 100
    assert "._" not in text


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
def test_the_kernel_meets_the_strict_class(example, device):
    module = example()
    report = check(module.RMS_NORM, module.rms_norm, precision="strict", device=device)
    assert report.passed and report.precision == "strict"


def test_eager_code_meets_the_relaxed_class_alone(example):
    def eager(x, weight, eps):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight

    operation = example().RMS_NORM
    report = check(operation, eager, device="cpu")
    assert report.passed and report.precision == "relaxed"
    assert check(operation, lambda x, weight, eps: torch.rms_norm(x, weight.shape, weight, eps), device="cpu").passed


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught(example, fault, monkeypatch):
    monkeypatch.setattr("rudnn_conformance._check.checker._SHRINK_SECONDS", 0)
    module = example(*FAULTS[fault])
    report = check(module.RMS_NORM, module.rms_norm, precision="strict", device="cpu")
    assert report.failures
    assert all(finding.mismatch.check != "exception" or finding.mismatch.out_of_bounds for finding in report.failures)
