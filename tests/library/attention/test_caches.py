"""float8 and latent caches, and the widest heads: exact widening, what is read, and what the kernels need."""

import logging
import math

import pytest
import torch

import rudnn
import rudnn_reference
from rudnn.runtime import checked_interpreter, compile_only, planning_for
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance.suite import RunSettings

pytestmark = pytest.mark.kernels

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
TABLE, LENGTHS = torch.tensor([[2, 0, 3]]), torch.tensor([40])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_within_bound(out, *arguments, **options):
    exact = rudnn_reference.paged_attention(*arguments, **options)["out"]
    assert ((out - exact.mid).abs() <= exact.rad).all()


def assert_widens_every_byte(dtype, half):
    """The output for a single key is that key's value."""
    v = torch.arange(256, dtype=torch.uint8).view(dtype).view(16, 1, 1, 16)
    q, k = torch.zeros(16, 1, 1, 16, dtype=half), torch.zeros_like(v)
    out = rudnn.paged_attention(q, k, v, torch.arange(16)[:, None], torch.ones(16, dtype=torch.int32))
    torch.testing.assert_close(out, v.to(half), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_byte_is_widened_exactly(dtype, half, target):
    with planning_for(target), checked_interpreter():
        assert_widens_every_byte(dtype, half)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_compiled_code_widens_every_byte_exactly(dtype, target):
    with kernels_on(RunSettings(device=target), 0) as emulation:
        assert_widens_every_byte(dtype, torch.bfloat16)
    assert emulation.launches


def test_a_scale_does_not_reach_a_row_without_keys():
    q, (k, v) = torch.randn(1, 2, 1, 16).half(), torch.randn(2, 4, 16, 1, 16).to(FLOAT8[0])
    scales = dict.fromkeys(("k_scale", "v_scale"), torch.tensor(math.nan))
    assert not rudnn.paged_attention(q, k, v, TABLE, 0 * LENGTHS, **scales).any()


def test_empty_float8_caches_give_zeros():
    q, cache = torch.randn(1, 2, 1, 16).half(), torch.empty(0, 16, 1, 16, dtype=FLOAT8[0])
    assert not rudnn.paged_attention(q, cache, cache, TABLE, 0 * LENGTHS, k_scale=torch.ones(1)).any()


@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 16), (torch.bfloat16, 64), (FLOAT8[0], 16)])
def test_a_latent_cache_is_read_once_and_not_padded(dtype, heads):
    q, cache = torch.randn(1, heads, 1, 576).bfloat16(), torch.randn(4, 32, 1, 576).to(dtype)
    arguments = (q, cache, cache[..., :512], TABLE, torch.tensor([64]))
    with planning_for("sm_90"), checked_interpreter() as work:
        assert_within_bound(rudnn.paged_attention(*arguments), *arguments)
    assert work.loaded_from(cache) == 64 * 576 * dtype.itemsize
    assert work.flops == 2 * heads * 64 * (576 + 512)


def as_it_is(*arguments, **options):
    return rudnn.paged_attention(*arguments, **options)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_a_remembered_call_tells_a_latent_cache_from_one_of_the_same_layout(first, compiled, caplog):
    """Each V has the same type, sizes, strides and alignment."""
    q, (cache, other) = torch.randn(1, 2, 1, 48).half(), torch.randn(2, 4, 16, 1, 48).to(FLOAT8[0])
    values = [cache[..., :32], other[..., :32], cache[..., 16:]]
    function = torch.compile(as_it_is, backend="aot_eager", fullgraph=True) if compiled else as_it_is
    rudnn.runtime.forget()
    for v in 2 * (values[first:] + values[:first]):
        scales = {"k_scale": torch.rand(()), "v_scale": torch.rand(1)}
        with caplog.at_level(logging.DEBUG, "rudnn.recipes"), checked_interpreter() as work:
            out = function(q, cache, v, TABLE, LENGTHS, **scales)
        assert_within_bound(out, q, cache, v, TABLE, LENGTHS, **scales)
        read = {tensor.data_ptr(): work.loaded_from(tensor) for tensor in (cache, v)}
        assert sum(read.values()) == 40 * (48 if v.data_ptr() == cache.data_ptr() else 48 + 32)
    assert not [record for record in caplog.records if record.name == "rudnn.recipes"]  # none of them ran directly


def test_sdpa_takes_the_widest_heads():
    q, k, v, grad_out = torch.randn(4, 1, 20, 512)
    expected = rudnn_reference.scaled_dot_product_attention(q, k, v, is_causal=True, grad_out=grad_out)
    out = rudnn.scaled_dot_product_attention(*(each.requires_grad_() for each in (q, k, v)), is_causal=True)
    for name, got in zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, (q, k, v), grad_out)), strict=True):
        assert ((got - expected[name].mid).abs() <= expected[name].rad).all(), name


@pytest.mark.parametrize(
    ("target", "heads", "batch", "rows"),
    [("sm_90", 16, 8, 16), ("sm_90", 128, 8, 64), ("sm_90", 128, 128, 64), ("sm_80", 128, 8, 32)],
)
def test_latent_decoding_fits_and_does_not_spill(target, heads, batch, rows):
    """The large batch does not split its keys."""
    q, cache = torch.empty(batch, heads, 1, 576).bfloat16(), torch.empty(16, 64, 1, 576).bfloat16()
    with compile_only(target) as builds:
        rudnn.paged_attention(q, cache, cache[..., :512], torch.empty(batch, 64).int(), torch.empty(batch).int())
    assert builds[0].plan.rows == rows
    assert builds[0].resources.fits and not builds[0].resources.spilled_bytes
