"""Where torch counts as correct, its kernels do not depend on the CPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

from rudnn_conformance import _operations
from rudnn_conformance._faults.cpu_kernels import AVX2_ONLY, cpu_has
from rudnn_conformance._workers.processes import CONTEXT

pytestmark = pytest.mark.skipif(not cpu_has("avx2"), reason="kernels are pinned only on CPUs with AVX2")


def onednn_types(log):
    """The types of the operands in oneDNN's log of what it ran."""
    return {name for line in log.splitlines() if ",exec," in line for name in re.findall(r"\b(?:src|wei):(\w+)", line)}


@pytest.mark.kernels
def test_no_half_precision_product_reaches_onednn(capfd):
    shapes = {"linear": [(64, 64), (64, 64)], "conv2d": [(2, 16, 16, 16), (16, 16, 3, 3)], "attention": [(64, 64)] * 3}
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            for operation, sizes in shapes.items():
                eager = _operations.operation(operation).faults.eager
                eager(*(torch.ones(size, dtype=dtype, requires_grad=True) for size in sizes)).sum().backward()
    assert onednn_types(capfd.readouterr().out) == {"f32"}


def test_the_study_pins_the_kernels_by_itself(tmp_path):
    unpinned = {name: value for name, value in os.environ.items() if name not in AVX2_ONLY}
    command = [sys.executable, "-m", "rudnn_conformance", "faults", "a dilated kernel is flipped", "--device", "cpu"]
    log = subprocess.check_output([*command, "--history", tmp_path], env=unpinned | {"ONEDNN_VERBOSE": "1"}, text=True)
    assert onednn_types(log) == {"f32"}


def test_child_processes_get_the_same_kernels():
    with CONTEXT.Pool(1) as pool:
        assert pool.apply(torch.backends.cpu.get_cpu_capability) == "AVX2"
        assert not pool.apply(eval, ["__import__('torch').ops.mkldnn._is_mkldnn_bf16_supported()"])
