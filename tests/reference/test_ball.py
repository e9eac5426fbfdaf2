"""The ball arithmetic: it encloses what float32 really computes, and not much more."""

import math
import operator
from fractions import Fraction

import pytest
import torch

from rudnn_reference._allowances import STEP
from rudnn_reference._ball import Ball, accumulate
from rudnn_reference._precision import STRICT, Precision
from rudnn_reference._weights import softmax_weights

LOWEST = torch.finfo(torch.float32).min


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def worst_ratio(got, ball):
    return float(((got.double() - ball.mid).abs() / ball.rad).nan_to_num(0, math.inf).max())


def around(ball, seed):
    """Float32 values at the edge of a ball."""
    return (ball.mid + 0.999 * ball.rad * normal(*ball.shape, seed=seed).sign()).float()


@pytest.mark.parametrize("step", [operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul])
def test_a_step_encloses_its_result_for_operands_at_their_edges(step):
    left, right = (Ball.exact(normal(2, 200, 200, seed=seed)[:, :2, :2]).rounded(torch.bfloat16) for seed in (1, 2))
    ratios = [worst_ratio(step(around(left, seed), around(right, seed + 99)), step(left, right)) for seed in range(40)]
    assert 0.9 < max(ratios) <= 1


@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_functions_enclose_their_results(name):
    ball = Ball.exact(10 * normal(5000)).rounded(torch.bfloat16)
    assert 0.9 < worst_ratio(getattr(around(ball, 1), name)(), getattr(ball, name)()) <= 1


def units_off(exact, units):
    """The float32 that lies so many places from the correctly rounded one: how PTX states an approximation."""
    return (exact.float().view(torch.int32) + units).view(torch.float32)


def gpu_exp(x, units):
    return units_off((x * math.log2(math.e)).double().exp2(), units)


def gpu_reciprocal(x, units):
    return units_off(x.double().reciprocal(), units)


@pytest.mark.parametrize("units", [-2, 2])
def test_exp_allows_two_units_from_the_correctly_rounded_result_and_no_more(units):
    x = torch.cat([torch.linspace(0, 16 * STEP, 4001), 10 * normal(5000)])
    assert 0.99 < worst_ratio(gpu_exp(x, units), Ball.exact(x).exp()) <= 1
    assert Ball.exact(torch.zeros(1)).exp().rad.item() == pytest.approx(2.5 * STEP)


@pytest.mark.parametrize("units", [-1, 1])
def test_division_allows_a_product_with_an_approximate_reciprocal(units):
    left, right = normal(200_000), normal(200_000, seed=1)
    assert 0.9 < worst_ratio(left * gpu_reciprocal(right, units), Ball.exact(left) / Ball.exact(right)) <= 1


@pytest.mark.parametrize("sign", [-1, 1])
def test_tanh_allows_a_sigmoid_of_approximate_instructions(sign):
    x = torch.linspace(-12, 12, 200_001)
    got = 2 * gpu_reciprocal(1 + gpu_exp(-2 * x, 2 * sign), -sign) - 1
    assert 0.5 < worst_ratio(got, Ball.exact(x).tanh()) <= 1


@pytest.mark.parametrize("units", [-2, 2])
@pytest.mark.parametrize("keys", [16, 4096])
def test_weights_allow_a_rescale_at_every_tile_with_exp_at_its_worst(keys, units):
    scores = torch.arange(keys) * 2.0**-26
    weights, peak = torch.zeros(0), scores[0]
    for tile in scores.split(16):
        weights = torch.cat([weights * gpu_exp(peak - tile[-1], units), gpu_exp(tile - tile[-1], units)])
        peak = tile[-1]
    shares = weights.double() / weights.double().sum()
    assert 0 < worst_ratio(shares, softmax_weights(Ball.exact(scores)).shares) <= 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_stored_result_is_within_half_a_unit_and_no_less(dtype):
    values = normal(20000).double() * 2.0 ** (30 * normal(20000, seed=1)).clamp(-30, 12) / 3
    got = values.float() if dtype == torch.float32 else values.float().to(dtype)
    exact = values if dtype == torch.float32 else values.float()
    assert 0.99 < worst_ratio(got, Ball.exact(exact).stored(dtype)) <= 1


FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_rounding_is_enclosed_tightly_in_every_binade_and_among_subnormals(dtype):
    numbers = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    numbers = numbers[numbers.isfinite()]
    halfway = (numbers[1:] + numbers[:-1]) / 2
    exact, got = Ball.exact(halfway), halfway.to(dtype)
    assert torch.equal(exact.stored(dtype).rad, (got.double() - exact.mid).abs())
    assert 0.85 < worst_ratio(got, exact.rounded(dtype)) <= 1
    assert Ball.exact(torch.zeros(1)).stored(dtype).rad == 0


def test_float8_saturates_as_on_a_gpu():
    values = Ball.exact(torch.tensor([449.0, -1e6, math.inf]))
    ball = values.stored(torch.float8_e4m3fn)
    assert ball.mid.tolist() == [448, -448, 448] and ball.rad.max() < 448 - 416
    assert values.stored(torch.float8_e5m2).rad.tolist() == [32, math.inf, 0]


def test_overflow_is_certain_possible_or_impossible():
    ball = Ball.exact(torch.tensor([-7e4, 65519.0, 6e4])).rounded(torch.float16).stored(torch.float16)
    assert ball.mid[0] == -math.inf and ball.rad[0] == 0
    assert ball.rad[1] == math.inf and ball.rad[2] < 64


def test_a_sum_of_products_has_the_exact_value_and_exact_zeros():
    left, right, start = normal(2, 7), normal(7, 1, seed=1), torch.tensor([[0.3], [0.0]])
    left[1] = 0
    ball = accumulate(torch.matmul, Ball.exact(left), Ball.exact(right), terms=7, start=Ball.exact(start))
    exact = sum(Fraction(a) * Fraction(b) for a, b in zip(left[0].tolist(), right[:, 0].tolist(), strict=True))
    assert ball.mid[0].item() == pytest.approx(float(exact + Fraction(start[0].item())), rel=1e-15)
    assert ball.mid[1] == ball.rad[1] == 0


def test_sigma_is_a_little_above_the_error_of_independent_roundings():
    left, right = normal(64, 256), normal(256, 64, seed=1)
    ball = Ball.exact(left).rounded(torch.bfloat16) @ Ball.exact(right)
    errors = (left.bfloat16().float() @ right - ball.mid) / ball.sigma
    assert 0.6 < errors.square().mean().sqrt() < 1


def test_only_the_declared_class_rounds():
    ball = Ball.exact(torch.ones(1))
    assert (
        STRICT.intermediate(ball, torch.float16).rad == 0 < Precision("relaxed").intermediate(ball, torch.float16).rad
    )
    assert Precision("relaxed").input(torch.ones(1)).rad == 0 < Precision(tf32=True).input(torch.ones(1)).rad


def test_one_lowest_key_does_not_widen_its_row():
    scores, bias = Ball.exact(normal(4, 9)) * 0.3, torch.zeros(9)
    hidden = softmax_weights(scores, bias.index_fill(0, torch.tensor(3), -math.inf)).normalised
    lowest = softmax_weights(scores, bias.index_fill(0, torch.tensor(3), LOWEST)).normalised
    assert torch.equal(lowest.mid, hidden.mid)
    assert (lowest.rad <= 1.1 * hidden.rad + 1e-37).all()


def test_a_row_of_the_lowest_value_is_uniform_to_float32_accuracy():
    weights = softmax_weights(Ball.exact(normal(4, 10)) * 0.3, torch.full((10,), LOWEST))
    for ball in (weights.normalised, weights.recomputed):
        assert ball.mid.flatten().tolist() == pytest.approx([0.1] * 40, rel=1e-15)
        assert ball.rad.max() < 1e-6
