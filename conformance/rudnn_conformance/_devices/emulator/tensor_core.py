"""The arithmetic of one tensor-core instruction, bit for bit.

The products of a block are exact. Each of them, and the accumulator, is cut to a fixed number of bits below the
largest exponent among them, where a product's exponent is the sum of its factors'. The pieces are added exactly,
and the sum is cut to float32 or rounded to float16.
"""

from dataclasses import dataclass

import numpy as np

from rudnn_conformance._devices.emulator.formats import FORMATS, Format

_ABSENT = -1000  # the exponent of a zero
_ORDINARY = 40  # factors within 2^±40 keep their products and scales well inside float32
_FLOAT8_SUM = Format("float8 sum", 32, 13, -126, FORMATS["f32"].largest)


@dataclass(frozen=True)
class TensorCore:
    a: Format
    b: Format
    result: Format
    kept_bits: int
    block: int  # products that are added at once
    least_exponent: int  # that terms are aligned to

    @classmethod
    def of(cls, target: str, a: Format, b: Format, result: Format) -> "TensorCore":
        bits, block_bits = {"sm_80": (24, 128), "sm_90": (25, 256)}[target]
        least = (4 if result.name == "f16" else -108) - bits
        return cls(a, b, result, 13 if a.bits == 8 else bits, block_bits // a.bits, least)

    def multiply(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        """c + aᵀ b in float32, for a of (K, ..., M), b of (K, ..., N) and c of (..., M, N)."""
        for start in range(0, len(a), self.block):
            c = self._add_block(a[start : start + self.block], b[start : start + self.block], c)
        return c

    def _add_block(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        finite_a, finite_b, finite_c = np.isfinite(a), np.isfinite(b), np.isfinite(c)
        if finite_a.all() and finite_b.all() and finite_c.all():
            return self._add_finite(a, b, c)
        plain = (a[..., None].astype(np.float64) * b[..., None, :]).sum(0) + c
        finite = self._add_finite(np.where(finite_a, a, 0), np.where(finite_b, b, 0), np.where(finite_c, c, 0))
        return np.where(np.isfinite(plain), finite, plain).astype(np.float32)

    def _add_finite(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        of_a, of_b = _exponents(a, self.a), _exponents(b, self.b)
        ordinary = _is_ordinary(of_a) and _is_ordinary(of_b)
        largest = _largest_sum(of_a, of_b) if ordinary else (of_a[..., None] + of_b[..., None, :]).max(0)
        largest = np.maximum(np.maximum(largest, _exponents(c, self.result)), self.least_exponent)
        scale = _power_of_two(self.kept_bits - largest)
        if ordinary:
            # Where this limit binds, every product is zero.
            terms = a[..., None] * b[..., None, :]
            terms *= np.minimum(scale, 2.0**127).astype(np.float32)
        else:
            terms = a[..., None].astype(np.float64) * b[..., None, :] * scale
        # The cast cuts towards zero, and a block's terms add up to less than 2^31.
        total = (terms.astype(np.int32).sum(0, dtype=np.int32) + np.trunc(c * scale)) / scale
        return self._narrow(total)

    def _narrow(self, total: np.ndarray) -> np.ndarray:
        if self.result.name == "f16":
            return total.astype(np.float16).astype(np.float32) + np.float32(0)
        if self.a.bits == 8:
            total = np.where(np.abs(total) < 2.0**128, _FLOAT8_SUM.round(total, "rz"), total)
        nearest = total.astype(np.float32)
        too_far = (np.abs(nearest) > np.abs(total)) & (np.abs(total) < 2.0**128)
        return (nearest.view(np.uint32) - too_far).view(np.float32) + np.float32(0)


def _exponents(values: np.ndarray, of: Format) -> np.ndarray:
    exponents = np.maximum((values.view(np.int32) >> 23 & 0xFF) - 127, of.least_exponent)
    exponents[values == 0] = _ABSENT
    return exponents


def _is_ordinary(exponents: np.ndarray) -> bool:
    return not ((np.abs(exponents) > _ORDINARY) & (exponents != _ABSENT)).any()


def _largest_sum(of_a: np.ndarray, of_b: np.ndarray) -> np.ndarray:
    """The largest a[k] + b[k], by a matrix product: up to 32 powers of 64 add up to less than the next power."""
    left, right = (_power_of_two(np.maximum(6 * exponents, -1023)) for exponents in (of_a, of_b))
    sums = np.moveaxis(left, 0, -1) @ np.moveaxis(right, 0, -2)
    return ((sums.view(np.int64) >> 52).astype(np.int32) - 1023) // 6


def _power_of_two(exponents: np.ndarray) -> np.ndarray:
    """Zero for −1023."""
    return ((exponents + 1023).astype(np.int64) << 52).view(np.float64)
