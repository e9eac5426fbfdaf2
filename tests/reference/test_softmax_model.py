"""The model of softmax: its values against exact arithmetic, and how tight its bounds stay."""

import math

import mpmath
import pytest
import torch

from rudnn_reference import softmax
from rudnn_reference._ops.softmax import row_sums
from rudnn_reference._precision import STRICT, Precision


def test_values_and_gradient_against_mpmath():
    x, grad_out = torch.tensor([0.3, -41.7, 5.1, 9.0]), torch.tensor([1.5, -2.0, 0.25, 7.0])
    balls = softmax(x, scale=-0.7, mask=torch.tensor([True, True, True, False]), grad_out=grad_out)
    with mpmath.workdps(60):
        powers = [mpmath.exp(mpmath.mpf(value) * -0.7) for value in x[:3].tolist()] + [0]
        out = [power / sum(powers) for power in powers]
        mean = sum(weight * upstream for weight, upstream in zip(out, grad_out.tolist(), strict=True))
        dx = [-0.7 * weight * (upstream - mean) for weight, upstream in zip(out, grad_out.tolist(), strict=True)]
    assert balls["out"].mid.tolist() == pytest.approx([float(value) for value in out], rel=1e-13, abs=0)
    assert balls["dx"].mid.tolist() == pytest.approx([float(value) for value in dx], rel=1e-13, abs=1e-15)


@pytest.mark.parametrize(("shape", "dim"), [((3, 4, 5), 0), ((3, 4, 5), -2), ((), 0), ((0, 3), -1), ((3, 0), -1)])
@pytest.mark.parametrize("precision", [STRICT, Precision("relaxed")])
def test_any_axis_against_autograd(shape, dim, precision):
    x, grad_out = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).half()
    exact = x.double().requires_grad_()
    out = exact.softmax(dim)
    balls = softmax(x, dim, precision=precision, grad_out=grad_out)
    torch.testing.assert_close(balls["out"].mid, out.detach(), rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(
        balls["dx"].mid, *torch.autograd.grad(out, exact, grad_out.double()), rtol=1e-12, atol=1e-14
    )


def test_an_empty_row_is_exactly_zero():
    x = torch.tensor([[1.0, 2.0], [-math.inf, -math.inf]])
    for ball in softmax(x, mask=torch.tensor([[False], [True]]), grad_out=torch.ones(2, 2)).values():
        assert not ball.mid.any()
        assert not ball.rad.any()


@pytest.mark.parametrize("precision", [STRICT, Precision("relaxed")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_finfo_min_widens_no_bound(precision, dtype):
    def radius(*row):
        return softmax(torch.tensor(row, dtype=dtype), precision=precision)["out"].rad[:2]

    lowest = torch.finfo(dtype).min
    assert (radius(0.5, 1.5, lowest) <= 1.2 * radius(0.5, 1.5, -math.inf)).all()
    assert (radius(lowest, lowest) <= max(0.02, 4 * torch.finfo(dtype).eps)).all()


def test_a_rows_sum_is_bounded_more_tightly_than_its_weights_are():
    """Eager code rounds x · scale, which moves the weights by far more than their own last place."""
    x, options = torch.linspace(90, 99, 50).bfloat16(), {"scale": 0.7, "precision": Precision("relaxed")}
    assert row_sums(x, **options).mid == pytest.approx(1)
    assert row_sums(x, **options).rad < 0.1 < 1 < softmax(x, **options)["out"].rad.sum()
