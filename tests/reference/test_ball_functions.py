"""The operations of a ball against mpmath: they enclose what float32 may give, and not much more."""

import math
import operator

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rudnn_reference import Ball, Precision

STEP, FLUSH = 2.0**-23, 2.0**-126
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture(autouse=True, scope="module")
def sixty_digits():
    with mpmath.workdps(60):
        yield


def ball_of(mid, rad=0.0, var=None, drift=0.0):
    mid = torch.tensor(mid, dtype=torch.float64)
    rad = torch.tensor(rad, dtype=torch.float64).expand(mid.shape)
    return Ball(mid, rad, rad.square() / 3 if var is None else torch.full_like(mid, var), drift)


def sizes(least, most):
    return st.floats(math.log2(least), math.log2(most)).map(lambda power: 2.0**power)


def signed(magnitudes):
    return st.builds(operator.mul, magnitudes, st.sampled_from([-1, 1]))


SHARES = st.just(0.0) | sizes(2**-30, 0.5)  # a radius as a share of its midpoint
PLACES = st.floats(-1, 1)
POSITIVE, MODERATE = sizes(1e-30, 1e30) | st.floats(0.5, 2), signed(sizes(1e-6, 50))

# The exact function, its arguments, and the most that it may add to the radius, given the argument and the result.
FUNCTIONS = {
    "abs": (abs, MODERATE, lambda x, y: 0),
    "square": (lambda x: x * x, signed(sizes(1e-15, 1e15)), lambda x, y: STEP / 2 * y),
    "sqrt": (mpmath.sqrt, POSITIVE, lambda x, y: 2 * STEP * y),
    "rsqrt": (lambda x: 1 / mpmath.sqrt(x), POSITIVE, lambda x, y: 5 * STEP * y),
    "log": (mpmath.log, POSITIVE, lambda x, y: 3 * STEP * (1 + y)),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), MODERATE, lambda x, y: (5 + x) * STEP * y),
    "erf": (mpmath.erf, MODERATE, lambda x, y: 6 * STEP),
}


def assert_holds(ball, exact, results, allowance, rounds=True):
    """The ball is centred on `exact`, holds each result once rounded, and reaches only `allowance` past them."""
    mid, rad = ball.mid.item(), ball.rad.item()
    assert mid == pytest.approx(float(exact), rel=1e-13, abs=1e-300)
    for result in results:
        assert abs((float(np.float32(result)) if rounds else result) - mid) <= rad + 1e-15 * (rad + abs(mid))
    reach = max(abs(result - exact) for result in results)
    assert rad <= 1.001 * (reach + allowance) + 2 * FLUSH


@pytest.mark.parametrize("name", FUNCTIONS)
@seeded
@given(data=st.data(), share=SHARES, place=PLACES)
def test_a_function_encloses_its_results_tightly(name, data, share, place):
    function, arguments, allowance = FUNCTIONS[name]
    mid = data.draw(arguments)
    rad = abs(mid) * share
    results = [function(mpmath.mpf(mid) + step * mpmath.mpf(rad)) for step in (-1, place, 1)]
    ball = getattr(ball_of(mid, rad), name)()
    most = allowance(abs(mid) + rad, abs(ball.mid.item()) + max(abs(y - ball.mid.item()) for y in results))
    assert_holds(ball, function(mpmath.mpf(mid)), results, most, rounds=name != "abs")


@pytest.mark.parametrize("step", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("order", [1, -1])
@seeded
@given(mid=MODERATE, share=SHARES, place=PLACES, number=MODERATE | st.integers(1, 2**26))
def test_a_number_on_either_side_is_rounded_as_a_kernel_gets_it(step, order, mid, share, place, number):
    def apply(x, y):
        return step(*[x, y][::order])

    rad, exact = abs(mid) * share, apply(mpmath.mpf(mid), number)
    results = [apply(mid + end * mpmath.mpf(rad), float(np.float32(number))) for end in (-1, place, 1)]
    size = abs(exact) + max(abs(result - exact) for result in results)
    size += abs(number) if step in (operator.add, operator.sub) else 0
    assert_holds(apply(ball_of(mid, rad), number), exact, results, 4 * STEP * size)


ROWS = st.lists(st.tuples(MODERATE, SHARES, PLACES), min_size=1, max_size=12)


def row_and_members(row):
    """A ball, and its values at the middle, at both ends and somewhere inside."""
    members = [[mid + end * mpmath.mpf(abs(mid) * share) for mid, share, _ in row] for end in (0, -1, 1)]
    members.append([mid + place * mpmath.mpf(abs(mid) * share) for mid, share, place in row])
    return ball_of([mid for mid, _, _ in row], [abs(mid) * share for mid, share, _ in row]), members


@seeded
@given(row=ROWS)
def test_a_mean_allows_a_division_or_a_product_with_the_reciprocal(row):
    ball, members = row_and_members(row)
    mean, count = ball.mean(0), len(row)
    size = float(ball.top.mean())
    assert mean.mid.item() == pytest.approx(float(mpmath.fsum(members[0]) / count), abs=1e-14 * size)
    for member in members:
        total = sum(np.float32(value) for value in member)
        for got in (total / np.float32(count), total * np.float32(1 / count)):
            assert abs(float(got) - mean.mid.item()) <= mean.rad.item()
    assert mean.rad <= ball.rad.mean() + (count + 7) * STEP * size


@seeded
@given(row=ROWS)
def test_the_largest_and_the_smallest_add_no_error(row):
    ball, members = row_and_members(row)
    for got, pick in [
        (ball.amax(0), max),
        (ball[0].maximum(ball[-1]), lambda member: max(member[0], member[-1])),
        (ball[0].minimum(ball[-1]), lambda member: min(member[0], member[-1])),
        (ball[0].maximum(0), lambda member: max(member[0], 0)),
    ]:
        assert_holds(got, pick(members[0]), [pick(member) for member in members], 0, rounds=False)


def test_reductions_take_several_axes_and_pairs_broadcast():
    x = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0)).double()
    ball = Ball.exact(x).rounded(torch.float16)
    for name in ("mean", "amax"):
        for options in [(-1,), ((0, 2), True)]:
            got, expected = getattr(ball, name)(*options), getattr(x, name)(*options)
            assert got.shape == got.rad.shape == got.var.shape == expected.shape
            assert torch.allclose(got.mid, expected, rtol=1e-14, atol=0)
    assert torch.equal(ball[0, 0].minimum(x).mid, x[0, 0].minimum(x))


def off_by(exact, error):
    """The float32 that is furthest from `exact` within `error`: an approximate instruction at its worst."""
    got = (exact + error).float()
    return got.where((got - exact).abs() <= error.abs(), got.nextafter(exact.float()))


def relatively_off(exact, share):
    return off_by(exact, exact * share)


def gpu_exp(x, sign):
    return relatively_off((x * math.log2(math.e)).double().exp2(), sign * 2.5 * STEP)


def gpu_log(x, sign):
    exact = x.double().log2()
    return off_by(exact, sign * 2 * STEP * exact.abs().clamp(min=1)) * math.log(2)


def polynomial_erf(x, sign):
    """Formula 7.1.26 of Abramowitz and Stegun."""
    t, total = 1 / (1 + 0.3275911 * x.abs()), 0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        total = (total + coefficient) * t
    return (1 - total * (-x * x).exp()) * x.sign()


WORST_WAYS = {
    "sqrt.approx": ("sqrt", lambda x, sign: relatively_off(x.double().sqrt(), sign * STEP)),
    "x times rsqrt.approx": ("sqrt", lambda x, sign: x * relatively_off(x.double().rsqrt(), sign * 2**-22.9)),
    "rsqrt.approx": ("rsqrt", lambda x, sign: relatively_off(x.double().rsqrt(), sign * 2**-22.9)),
    "div.full of sqrt.approx": (
        "rsqrt",
        lambda x, sign: relatively_off(1 / relatively_off(x.double().sqrt(), sign * STEP).double(), -sign * 2 * STEP),
    ),
    "lg2.approx": ("log", gpu_log),
    "div.full of ex2.approx": (
        "sigmoid",
        lambda x, sign: relatively_off(1 / (1 + gpu_exp(-x, sign)).double(), -sign * 2 * STEP),
    ),
    "libdevice's erf": ("erf", lambda x, sign: relatively_off(x.double().erf(), sign * 2.5 * STEP)),
    "a polynomial for erf": ("erf", polynomial_erf),
}


@pytest.mark.parametrize("way", WORST_WAYS)
def test_approximate_instructions_fit_and_use_a_fair_part_of_the_bound(way):
    name, compute = WORST_WAYS[way]
    x = torch.cat([torch.linspace(-80, 80, 50_001), torch.linspace(-3, 3, 100_001)])
    x = x if name in ("sigmoid", "erf") else x.exp()
    ball = getattr(Ball.exact(x), name)()
    assert 0.25 < max(float(((compute(x, sign) - ball.mid).abs() / ball.rad).max()) for sign in (-1, 1)) <= 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sigma_follows_the_scatter_of_the_argument(name):
    noise = torch.randn(20_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 1e-3
    ball = getattr(ball_of(1.3, 0.1, var=1e-6), name)()
    assert 0.95 < (getattr(1.3 + noise, name)() - ball.mid).square().mean().sqrt() / ball.sigma < 1.02


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("mid", [0.01, 1.0, 3.0])
def test_sigma_covers_an_argument_that_leans(name, mid):
    ball = getattr(ball_of(mid, 0.1 * mid, var=0.0, drift=1e-4), name)()
    lean = (getattr(torch.tensor(mid * (1 - 1e-4), dtype=torch.float64), name)() - ball.mid).abs()
    assert lean <= 1.42 * ball.sigma
    assert 0.5e-4 <= ball.drift < 2.1e-4


def test_the_largest_takes_its_variance_from_those_that_may_be_largest():
    assert ball_of([1.0, 0.9, -5.0], [0.0, 0.3, 3.0]).amax(0).var.item() == pytest.approx(0.03)


@pytest.mark.parametrize(
    ("name", "mid", "rad", "expected"),
    [
        ("sqrt", 0.0, 0.0, (0.0, 0.0)),
        ("sqrt", 0.0, 4.0, (0.0, 2.0)),
        ("sqrt", 1.0, 2.0, (1.0, 1.0)),
        ("sqrt", 2.0**-140, 0.0, (2.0**-70, 2.0**-70)),  # a GPU reads a subnormal as zero
        ("sqrt", -1.0, 0.5, (math.nan, 0.0)),
        ("rsqrt", 0.0, 0.0, (math.inf, 0.0)),
        ("rsqrt", 1.0, 1.0, (1.0, math.inf)),
        ("rsqrt", math.inf, 0.0, (0.0, 0.0)),
        ("log", 0.0, 0.0, (-math.inf, 0.0)),
        ("log", 1.0, 2.0, (0.0, math.inf)),
        ("log", -1.0, 0.0, (math.nan, 0.0)),
        ("sigmoid", -math.inf, 0.0, (0.0, 0.0)),
        ("sigmoid", 0.0, math.inf, (0.5, 0.5)),
        ("square", 0.0, 2.0, (0.0, 4.0)),
    ],
)
def test_singularities(name, mid, rad, expected):
    ball = getattr(ball_of(mid, rad), name)()
    assert (ball.mid.item(), ball.rad.item()) == pytest.approx(expected, rel=1e-5, abs=0, nan_ok=True)


SPECIAL = [0.0, -0.0, 1e-45, 1.0, -1.0, 800.0, -800.0, 3e38, -3e38, math.inf, -math.inf, math.nan]
STEPS = [
    *map(operator.methodcaller, [*FUNCTIONS, "exp", "tanh"]),
    *(operator.methodcaller(name, -1, True) for name in ("sum", "mean", "amax")),
    *(lambda x, step=step: step(x, x[:, :1]) for step in (operator.add, operator.mul, operator.truediv, Ball.maximum)),
    lambda x: x - x,
]


@seeded
@given(steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_a_radius_is_never_nan_or_negative_and_is_zero_unless_the_value_is_finite(steps):
    ball = Ball.exact(torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL)))
    for step in steps:
        ball = step(ball)
        assert (ball.rad >= 0).all() and not ball.rad[~ball.mid.isfinite()].any()


@pytest.mark.parametrize("step", [operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul])
def test_a_tensor_on_either_side_is_exact(step):
    tensor = torch.tensor([[0.1, 2], [3, -4]], dtype=torch.bfloat16, requires_grad=True)
    ball, same = ball_of([[1.0, 0.3], [-2.0, 5.0]], 0.01), Ball.exact(tensor)
    for got, expected in [(step(ball, tensor), step(ball, same)), (step(tensor, ball), step(same, ball))]:
        torch.testing.assert_close((got.mid, got.rad), (expected.mid, expected.rad), rtol=1e-14, atol=0)


def test_numpy_numbers_are_numbers():
    assert (np.float32(3) - ball_of([1.0]) * np.int64(2)).mid.tolist() == [1.0]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: Ball(*torch.ones(3, 2)), TypeError, "mid must be a float64 tensor, not torch.float32"),
        (lambda: Ball(torch.ones(2).double(), 0.1, 0.0), TypeError, "rad must be a float64 tensor, not float"),
        (lambda: Ball.exact([1.0]), TypeError, "takes a tensor of real numbers, not list"),
        (lambda: Ball.exact(torch.ones(1) * 1j), TypeError, "not torch.complex64"),
        (lambda: ball_of(1.0) + None, TypeError, "not NoneType"),
        (lambda: 1j * ball_of(1.0), TypeError, "not complex"),
        (lambda: ball_of([1.0], 0.1).map(torch.neg), ValueError, "only move elements"),
        (lambda: ball_of([1.0]).map(torch.cos), ValueError, "only move elements"),
        (lambda: Precision("tf32"), ValueError, '"strict" or "relaxed", not \'tf32\''),
        (lambda: Precision(tf32="no"), TypeError, "True or False"),
    ],
)
def test_misuse_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
