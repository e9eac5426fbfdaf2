"""Where torch counts as correct, its kernels do not depend on the CPU."""

import re

import pytest
import torch

from rudnn_conformance._engine.processes import CONTEXT
from rudnn_conformance._faults.correct import EAGER
from rudnn_conformance._faults.cpu_kernels import cpu_has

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
                EAGER[operation](
                    *(torch.ones(size, dtype=dtype, requires_grad=True) for size in sizes)
                ).sum().backward()
    assert onednn_types(capfd.readouterr().out) == {"f32"}


def test_child_processes_get_the_same_kernels():
    with CONTEXT.Pool(1) as pool:
        assert pool.apply(torch.backends.cpu.get_cpu_capability) == "AVX2"
        assert not pool.apply(eval, ["__import__('torch').ops.mkldnn._is_mkldnn_bf16_supported()"])
