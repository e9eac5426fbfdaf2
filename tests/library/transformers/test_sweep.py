"""A sample of the sweep over all architectures, here on the real kernels."""

import importlib
from pathlib import Path

import pytest
import transformers


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module("sweep")


def outcomes(sweep, kind):
    return {scenario: outcome for scenario, (outcome, _) in sweep.outcomes(kind).items() if outcome != sweep.NOT_RUN}


TEXT = ("plain", "padded", "dynamic cache", "static cache", "flattened")
SAMPLE = {
    "gemma4_text": dict.fromkeys(TEXT, "right"),  # drops its first queries before the layers that share a cache
    "minimax_m3_vl_text": dict.fromkeys(TEXT, "refused"),  # passes its choice of key blocks, and no mask
    "pegasus_x": dict.fromkeys(TEXT[:4], "right"),  # its causal layers have is_causal = False
    "deepseek_v4": dict.fromkeys(TEXT, "right") | {"flattened": "refused"},  # joins a bias to its mask
    "modernbert": dict.fromkeys(("plain", "padded", "flattened"), "right"),  # a window on both sides
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_sample(sweep, kind):
    assert outcomes(sweep, kind) == SAMPLE[kind]


def test_the_sweep_notices_an_adapter_that_ignores_masks_and_documents(sweep, monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    right = functions["rudnn"]
    monkeypatch.setitem(functions, "rudnn", lambda *arguments, **_: right(*arguments[:4], None))
    with sweep.exact_model_for_kernels():
        found = outcomes(sweep, "llama")
    assert (found["plain"], found["padded"], found["flattened"]) == ("right", "wrong", "wrong")
