"""Rounding, against exact fractions, torch's casts and an independent model of the tensor cores."""

import importlib
import sys
from fractions import Fraction
from types import ModuleType

import numpy as np
import pytest
import torch

from rudnn_conformance._devices.emulator.formats import FORMATS, fma_float64
from rudnn_conformance._devices.emulator.tensor_core import TensorCore

DTYPES = {
    "f32": torch.float32,
    "tf32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
PRODUCTS = [
    *(
        (target, "MMA", form)
        for target in ("sm_80", "sm_90")
        for form in (
            "m16n8k16.f32.f16.f16.f32",
            "m16n8k16.f32.bf16.bf16.f32",
            "m16n8k8.f32.tf32.tf32.f32",
            "m16n8k16.f16.f16.f16.f16",
        )
    ),
    *(
        ("sm_90", "WGMMA", f"m64n8{form}")
        for form in ("k16.f32.bf16.bf16", "k16.f32.f16.f16", "k16.f16.f16.f16", "k8.f32.tf32.tf32")
    ),
    *(("sm_90", "WGMMA", f"m64n8k32.{form}") for form in ("f32.e4m3.e4m3", "f32.e5m2.e4m3", "f16.e4m3.e5m2")),
]


@pytest.fixture
def mmasim(monkeypatch):
    # Its float64 products build a C++ extension on import, and are not needed here.
    monkeypatch.setitem(sys.modules, "mmasim.arithmetic.fma", ModuleType("fma"))
    return importlib.import_module("mmasim.nv_ptx.sim")


def drawn(generator, kind, shape, spread, centre=0, specials=()):
    exponents = torch.randint(-spread, spread + 1, shape, generator=generator) + centre
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * 2.0 ** exponents.double()
    for special in (0.0, *specials):
        values[torch.rand(shape, generator=generator) < (0.01 if special else 0.2)] = special
    return values.clamp(-448, 448).to(DTYPES[kind]) if kind == "e4m3" else values.to(DTYPES[kind])


@pytest.mark.parametrize(("target", "instruction", "form"), PRODUCTS)
def test_products_match_an_independent_model_bit_for_bit(mmasim, target, instruction, form):
    model = getattr(mmasim, instruction)({"sm_80": "Ampere", "sm_90": "Hopper"}[target], form)
    result, a_kind, b_kind = form.split(".")[1:4]
    core = TensorCore.of(target, FORMATS[a_kind], FORMATS[b_kind], FORMATS[result])
    generator, least = torch.Generator().manual_seed(0), FORMATS[a_kind].least_exponent
    regimes = [(0, 0, ()), (4, 0, ()), (-least, 0, ()), (3, least // 2, ()), (3, least, ()), (3, -least // 2, ())]
    for spread, centre, specials in [*regimes, (2, 0, (float("inf"), -float("inf"), float("nan")))] * 4:
        a = drawn(generator, a_kind, (model.m, model.k), spread, centre, specials)
        b = drawn(generator, b_kind, (model.k, model.n), spread, centre, specials)
        c = drawn(generator, result, (model.m, model.n), spread, 2 * centre, specials)
        left, right = (
            FORMATS["tf32" if a_kind == "tf32" else "f32"].decode(x.float().numpy().view("u4")) for x in (a, b)
        )
        with np.errstate(all="ignore"):
            got = core.multiply(left.T.copy(), right, c.float().numpy())
        expected = model(a, b, c).float().numpy()
        np.testing.assert_array_equal(got, expected, strict=True)
        assert (np.signbit(got) == np.signbit(expected))[got == 0].all()


@pytest.mark.parametrize("kind", ["f16", "bf16", "e4m3", "e5m2"])
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_every_value_and_every_tie_is_rounded_as_torch_does(kind, wide):
    one = FORMATS[kind]
    values = np.unique(one.decode(np.arange(2**one.bits).astype(one.raw)))
    values = values[np.isfinite(values)]
    ties = values[1:] / 2 + values[:-1] / 2
    exact = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    expected = torch.from_numpy(exact).to(DTYPES[kind]).float().numpy()
    np.testing.assert_array_equal(one.decode(one.encode(exact.astype(wide))), expected)


def test_a_float64_fma_rounds_once():
    a, b, c = np.random.default_rng(0).standard_normal((3, 3000))
    c = np.concatenate([c[:1000], -(a * b)[1000:2000], c[2000:] * 2.0**-54])
    assert fma_float64(a, b, c).tolist() == [
        float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)
    ]
