"""Floating-point formats: their bits as values, and values rounded to their bits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

_ROUNDINGS: dict[str, Callable[..., np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    fraction: int  # bits after the point
    least_exponent: int  # of a normal number
    largest: float

    @property
    def raw(self) -> np.dtype:
        return np.dtype(f"u{self.bits // 8}")

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """As float32, which holds every narrower format exactly."""
        if self.name == "tf32":
            return (raw & np.uint32(0xFFFFE000)).view(np.float32)
        if self.bits >= 32:
            return raw.view(f"f{self.bits // 8}")
        return _values_of(self.name).take(raw)

    def round(self, exact: np.ndarray, mode: str = "rn", *, saturate: bool = False) -> np.ndarray:
        """float64 values that this format holds. `exact` may also be rounded to odd."""
        exact = exact.astype(np.float64, copy=False)
        step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, self.least_exponent) - self.fraction)
        rounded = _ROUNDINGS[mode](exact / step) * step
        beyond = np.abs(rounded) > self.largest
        if not beyond.any():
            return rounded
        inwards = {"rz": True, "rm": exact > 0, "rp": exact < 0}.get(mode, False)
        stays_finite = saturate | (inwards & np.isfinite(exact))
        return np.where(beyond, np.copysign(np.where(stays_finite, self.largest, np.inf), exact), rounded)

    def encode(self, exact: np.ndarray, mode: str = "rn", *, saturate: bool = False) -> np.ndarray:
        nearest = mode == "rn" and not saturate
        if self.name in ("f16", "f32", "f64"):
            values = exact if nearest or self.name == "f64" else self.round(exact, mode, saturate=saturate)
            return values.astype(f"f{self.bits // 8}", copy=False).view(self.raw)
        if not (nearest and self.name == "bf16" and exact.dtype == np.float32):
            exact = self.round(exact, mode, saturate=saturate).astype(np.float32)
        wide = exact.view(np.uint32)
        if self.name == "tf32":
            return wide
        if self.name == "bf16":
            narrow = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16
        else:
            magnitudes = _values_of(self.name)[:128]
            narrow = np.searchsorted(magnitudes[~np.isnan(magnitudes)], np.abs(exact)) | wide >> 31 << 7
        return np.where(np.isnan(exact), 2 ** (self.bits - 1) - 1, narrow).astype(self.raw)

    def flush(self, values: np.ndarray) -> np.ndarray:
        """Subnormal numbers become zeros of their sign."""
        return values * (np.abs(values) >= 2.0**self.least_exponent)


FORMATS = {
    one.name: one
    for one in (
        Format("f64", 64, 52, -1022, float(np.finfo(np.float64).max)),
        Format("f32", 32, 23, -126, (2 - 2**-23) * 2.0**127),
        Format("tf32", 32, 10, -126, (2 - 2**-10) * 2.0**127),
        Format("f16", 16, 10, -14, 65504.0),
        Format("bf16", 16, 7, -126, (2 - 2**-7) * 2.0**127),
        Format("e4m3", 8, 3, -6, 448.0),
        Format("e5m2", 8, 2, -14, 57344.0),
    )
}


def format_of(kind: str) -> Format | None:
    """Also of a packed pair, such as f16x2."""
    return FORMATS.get(kind.removesuffix("x2"))


def sum_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a + b in float64, with the last bit set if it is inexact, so that rounding it again rounds only once."""
    total, error = _two_sum(a, b)
    must_move = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)


def sum_towards_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total, error = _two_sum(a, b)
    too_far = (np.sign(error) * np.sign(total) < 0) | (np.isinf(total) & np.isfinite(a) & np.isfinite(b))
    return np.where(too_far, np.nextafter(total, 0), total)


def fma_float64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Rounded once, unless the product overflows or underflows (Boldo and Melquiond, 2008)."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(product, c)
    rest = sum_to_odd(total_error, product_error)
    return np.where(np.abs(rest) > 0, total + rest, total)


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


@cache
def _values_of(name: str) -> np.ndarray:
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[name]
    every_pattern = np.arange(2 ** (8 * dtype.itemsize), dtype=f"u{dtype.itemsize}")
    values = torch.from_numpy(every_pattern).view(dtype).float().numpy()
    return np.where(np.isnan(values), np.float32("nan"), values)  # quiet ones only
