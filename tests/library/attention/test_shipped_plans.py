"""Each branch of the planners gives results within the strict bound, at a length that crosses its tiles."""

import pytest
import torch

import rudnn
import rudnn_reference
from rudnn.runtime import TARGETS, checked_interpreter, planning_for

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("head_size", "options"), [(64, {}), (128, {}), (128, {"softcap": 20.0}), (256, {}), (512, {})]
)
def test_forward_and_backward(target, head_size, options):
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, 1, 135, head_size, generator=generator).bfloat16()
    expected = rudnn_reference.attention(q, k, v, causal=True, grad_out=grad_out, **options)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    with planning_for(target), checked_interpreter():
        out = rudnn.attention(*leaves, causal=True, **options)
        results = (out, *torch.autograd.grad(out, leaves, grad_out))
    for name, got in zip(("out", "dq", "dk", "dv"), results, strict=True):
        assert ((got - expected[name].mid).abs() <= expected[name].rad).all(), name
