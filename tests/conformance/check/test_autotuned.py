import re

import pytest

pytestmark = pytest.mark.kernels

SOURCE = """
import os
import torch, triton, triton.language as tl

def die(arguments):
    os._exit(3)

def prune(configs, arguments, **_):
    return configs if arguments["length"] == 63 else configs[:1]

configs = [triton.Config({"TAG": tag}, pre_hook=die if tag == 5 else None) for tag in range(6)]

@triton.autotune(configs, key=[], prune_configs_by={"early_config_prune": prune})
@triton.jit
def idle(length, TAG: tl.constexpr):
    pass

def softmax(x):
    if x.numel() > 1000:
        raise NotImplementedError
    idle[(1,)](63 if x.shape[1] == 1 else 0)
    return torch.softmax(x, -1)
"""


def test_a_configuration_that_crashes_is_named_and_replayed(rudnn, folder):
    (folder / "mine.py").write_text(SOURCE)
    declared = "--device cpu --dtypes float32 --no-gradients --layouts contiguous --features none"
    result = rudnn(f"check --softmax mine.py:softmax {declared} --junit junit.xml")
    assert result.exit_code == 1, result.output
    assert "idle: 6 of 6 checked" in result.stdout
    assert "float32/mine.idle with TAG=" in (folder / "junit.xml").read_text()
    again = rudnn(re.search(r"^  rudnn (replay \S+)$", result.stdout, re.MULTILINE)[1] + " --device cpu")
    assert again.exit_code == 1
    assert all("the process died" in text and "idle with TAG=5" in text for text in (result.stdout, again.stdout))
