"""Each mend to Triton's interpreter, held to torch."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from rudnn.runtime import checked_interpreter

pytestmark = pytest.mark.kernels
SIZE = 1024


def samples(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(SIZE, generator=generator) * 4 ** torch.randn(SIZE, generator=generator)).to(dtype)


@triton.jit
def apply(function: tl.constexpr, left, right, out, size: tl.constexpr):
    cells = tl.arange(0, size)
    tl.store(out + cells, function(tl.load(left + cells), tl.load(right + cells)))


def elementwise(function, left, right=None, dtype=None):
    out = torch.empty(len(left), dtype=dtype or left.dtype)
    with checked_interpreter():
        apply[(1,)](function, left, left if right is None else right, out, len(left))
    return out


def run(kernel, *arguments):
    with checked_interpreter():
        kernel[(1,)](*arguments)


def assert_same(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def identity(left, right):
    return left


def test_bfloat16_arithmetic_rounds_each_step():
    @triton.jit
    def formula(left, right):
        return tl.where(left < right, -left * right + left, left - 1.5)

    left, right = samples(0, torch.bfloat16), samples(1, torch.bfloat16)
    assert_same(elementwise(formula, left, right), torch.where(left < right, -left * right + left, left - 1.5))


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.int32])
def test_casts_to_bfloat16_round_to_nearest_even(source):
    values = (samples(0) * 100).to(source)
    values[:2] = torch.tensor([257, 259])  # both lie halfway
    assert_same(elementwise(identity, values, dtype=torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_round_and_saturate(dtype):
    values = samples(0)
    values[0] = 1e9
    expected = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    assert_same(elementwise(identity, values, dtype=dtype), expected)
    assert_same(elementwise(identity, expected, dtype=torch.float32), expected)


def test_a_cast_towards_zero_truncates():
    @triton.jit
    def truncate(left, right):
        return left.to(tl.bfloat16, fp_downcast_rounding="rtz")

    values = samples(0)
    assert_same(elementwise(truncate, values), (values.view(torch.int32) & -65536).view(torch.float32))


def test_fma_rounds_once():
    @triton.jit
    def residual(left, right):
        return tl.fma(left, right, -(left * right))

    left, right = samples(0), samples(1)
    assert_same(elementwise(residual, left, right), left.double() * right.double() - (left * right).double())


def test_maximum_ignores_nan():
    @triton.jit
    def larger(left, right):
        return max(tl.maximum(left, right), right)

    left, right = samples(0), samples(1)
    left[::3] = torch.nan
    assert_same(elementwise(larger, left, right), torch.fmax(left, right))


def test_exp2_flushes_subnormal_results():
    @triton.jit
    def power(left, right):
        return tl.exp2(left)

    assert elementwise(power, torch.tensor([-126.0, -127.0])).tolist() == [2.0**-126, 0]


def test_libdevice_functions_run():
    @triton.jit
    def formula(left, right):
        return libdevice.tanh(left)

    assert_same(elementwise(formula, samples(0)), samples(0).double().tanh().float())


def test_a_bfloat16_sum_adds_numbers_not_bits():
    @triton.jit
    def total(left, right):
        return tl.sum(left)

    values = (torch.arange(16) - 4).bfloat16()
    assert_same(elementwise(total, values)[0], values.sum())


@triton.jit
def multiply(left, right, out, precision: tl.constexpr):
    cells = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + cells, tl.dot(tl.load(left + cells), tl.load(right + cells), input_precision=precision))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_products_accumulate_in_float32(dtype):
    left, right = (torch.randint(-250, 250, (32, 32), generator=torch.Generator().manual_seed(n)) for n in (0, 1))
    out = torch.empty(32, 32)
    run(multiply, left.to(dtype), right.to(dtype), out, None)
    assert_same(out, left @ right)


@pytest.mark.parametrize(("precision", "expected"), [(None, 1.0), ("tf32", 1.0), ("ieee", 1 + 2**-12)])
def test_float32_products_are_tf32_unless_told_otherwise(precision, expected):
    out = torch.empty(32, 32)
    run(multiply, torch.eye(32), torch.full((32, 32), 1 + 2**-12), out, precision)
    assert (out == expected).all()


def test_loop_variables_wrap_and_divide_as_machine_integers():
    @triton.jit
    def kernel(out, end):
        for index in range(-7, end):
            tl.store(out, index // 2)
            tl.store(out + 1, index % 2)
            tl.store(out + 2, index * 1_000_000_000)
        for wide in tl.range(end.to(tl.int64), end + 1):
            tl.store(out + 3, wide * 1_000_000_000)

    out, index = torch.empty(4, dtype=torch.int64), torch.tensor(-7, dtype=torch.int32)
    run(kernel, out, -6)
    assert out.tolist() == [index.div(2, rounding_mode="trunc"), index.fmod(2), index * 10**9, -6 * 10**9]


def test_float_arguments_are_float32():
    @triton.jit
    def kernel(values, out, factor):
        tl.store(out, tl.load(values) * factor)

    values, out = torch.tensor([60000.0], dtype=torch.float16), torch.empty(1)
    run(kernel, values, out, 1.1)
    assert_same(out, values.float() * 1.1)


def test_a_masked_load_without_other_is_undefined():
    @triton.jit
    def kernel(values, out):
        cells = tl.arange(0, 2)
        tl.store(out + cells, tl.load(values + cells, cells < 1))
        tl.store(out + 2, tl.load(values, False, 0.0))

    out = torch.empty(3)
    run(kernel, torch.ones(1), out)
    assert_same(out, torch.tensor([1, torch.nan, 0]))


def test_bfloat16_atomics_lose_no_addend():
    @triton.jit
    def kernel(values, out):
        cells = tl.arange(0, 16)
        tl.atomic_add(out + cells % 3, tl.load(values + cells))

    values, out = torch.arange(16).bfloat16(), torch.ones(3).bfloat16()
    expected = out.index_add(0, torch.arange(16) % 3, values)
    run(kernel, values, out)
    assert_same(out, expected)
