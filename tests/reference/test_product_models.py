"""The models of linear and conv2d: their values against exact arithmetic, and their bounds against roundings."""

import itertools
from fractions import Fraction

import pytest
import torch
from torch.nn import functional

from rudnn_reference import conv2d, linear
from rudnn_reference._precision import STRICT, Precision


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def share_of_bound(got, ball):
    return float(((got.double() - ball.mid).abs() / ball.rad).nan_to_num(0).max())


def assert_matches_autograd(model, function, inputs, **options):
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    out = function(*exact, **options)
    grad_out = torch.randn(out.shape)
    balls = model(*inputs, **options, grad_out=grad_out)
    expected = [out.detach(), *torch.autograd.grad(out, exact, grad_out.double())]
    assert list(balls) == ["out", "dinput", "dweight", "dbias"][: len(expected)]
    for ball, tensor in zip(balls.values(), expected, strict=True):
        torch.testing.assert_close(ball.mid, tensor, rtol=1e-12, atol=1e-12)


def test_conv2d_against_fractions():
    image, weight, bias = torch.randn(4, 4, 5), torch.randn(2, 2, 2, 3), torch.randn(2)
    out = conv2d(image, weight, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)["out"].mid
    assert out.shape == (2, 3, 5)
    for group, row, col in itertools.product(*map(range, out.shape)):
        total = Fraction(float(bias[group]))
        for channel, down, across in itertools.product(range(2), range(2), range(3)):
            y, x = 2 * row + down - 1, col + 2 * across - 2
            if 0 <= y < 4 and 0 <= x < 5:
                pixel, tap = image[2 * group + channel, y, x], weight[group, channel, down, across]
                total += Fraction(float(pixel)) * Fraction(float(tap))
        assert abs(Fraction(float(out[group, row, col])) - total) < 1e-14


def test_linear_against_fractions():
    input, weight, bias = torch.randn(7), torch.randn(3, 7), torch.randn(3)
    for got, row, start in zip(linear(input, weight, bias)["out"].mid, weight, bias, strict=True):
        products = (Fraction(left) * Fraction(right) for left, right in zip(input.tolist(), row.tolist(), strict=True))
        assert abs(Fraction(float(got)) - sum(products, Fraction(float(start)))) < 1e-14


@pytest.mark.parametrize(
    "shapes",
    [[(2, 3, 5), (4, 5), (4,)], [(5,), (4, 5), ()], [(3, 5), (5,)], [(0, 5), (4, 5), (4,)], [(3, 0), (4, 0), (4,)]],
)
def test_linear_gradients(shapes):
    assert_matches_autograd(linear, functional.linear, [torch.randn(shape) for shape in shapes])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("batch", [(2,), (), (0,)])
@pytest.mark.parametrize(
    "options", [{"padding": "valid"}, {"padding": "same", "dilation": (3, 1)}, {"stride": (3, 2), "padding": (0, 4)}]
)
def test_conv2d_gradients(batch, options):
    inputs = [torch.randn(*batch, 4, 7, 6), torch.randn(6, 2, 2, 3), torch.randn(6)]
    assert_matches_autograd(conv2d, functional.conv2d, inputs, groups=2, **options)


def test_small_integers_have_one_right_answer():
    ones = torch.ones(1, 257, dtype=torch.bfloat16)
    ball = linear(ones, ones, torch.tensor([2.0], dtype=torch.bfloat16))["out"]
    assert (float(ball.mid), float(ball.rad)) == (260, 0), "259 is a tie, and rounds to even"
    assert linear(ones, ones * 0.5)["out"].rad > 0


def test_rounding_before_the_bias_is_relaxed_but_not_strict():
    input, weight, bias = (torch.randn(shape).bfloat16() for shape in ((16, 8), (16, 8), (16,)))
    once = (input.float() @ weight.float().T + bias.float()).bfloat16()
    twice = (input.float() @ weight.float().T).bfloat16() + bias
    strict, relaxed = (
        linear(input, weight, bias, precision=precision)["out"] for precision in (STRICT, Precision("relaxed"))
    )
    assert 0.9 < share_of_bound(once, strict) <= 1 < share_of_bound(twice, strict)
    assert 0.5 < share_of_bound(twice, relaxed) <= 1


def test_tf32_is_within_the_bound_only_where_declared():
    input, weight, cut = torch.tensor([[1 + 2**-12]]), torch.ones(1, 1), torch.ones(1, 1)
    assert share_of_bound(cut, linear(input, weight, precision=Precision("relaxed"))["out"]) > 100
    assert share_of_bound(cut, linear(input, weight, precision=Precision(tf32=True))["out"]) < 1


def test_a_sample_of_rows_has_the_bounds_of_the_whole():
    input, weight, grad_out, rows = torch.randn(9, 5), torch.randn(4, 5), torch.randn(9, 4), [1, 7]
    whole, sample = linear(input, weight, grad_out=grad_out), linear(input[rows], weight, grad_out=grad_out[rows])
    for name in ("out", "dinput"):
        torch.testing.assert_close(sample[name].rad, whole[name].rad[rows], rtol=1e-12, atol=0)
