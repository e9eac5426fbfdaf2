"""The interpreter's arithmetic, corrected to a GPU's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from rudnn.runtime.interpreter.formats import decode, encode, is_raw, truncate_to_tf32

_numpy_types: dict[str, np.dtype] = {}


def numpy_type(kind: Any) -> np.dtype:
    """Triton's own look-up rebuilds its table on every call."""
    if kind.name not in _numpy_types:
        _numpy_types[kind.name] = _get_np_dtype(kind)
    return _numpy_types[kind.name]


def numbers(handle: TensorHandle) -> np.ndarray:
    return decode(handle.data, handle.dtype.scalar)


def rounded(values: np.ndarray, kind: Any) -> TensorHandle:
    return TensorHandle(encode(values, kind) if is_raw(kind) else values.astype(numpy_type(kind), copy=False), kind)


class FaithfulArithmetic(InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        # The overflow checks only assert in debug builds, and cost the interpreter most of its time.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        result = op(numbers(lhs), numbers(rhs))
        if result.dtype == np.bool_:
            return TensorHandle(result, tl.int1)
        return rounded(result, lhs.dtype.scalar)

    def unary_op(self, arg: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        return rounded(op(numbers(arg)), arg.dtype.scalar)

    def cast_impl(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        return rounded(numbers(src), dst_type.scalar)

    def create_fp_to_fp(self, src: TensorHandle, dst_type: Any, rounding_mode: Any) -> TensorHandle:
        result = self.cast_impl(src, dst_type)
        if rounding_mode == ir.ROUNDING_MODE.RTZ:
            bits = result.data.view(f"u{result.data.itemsize}")
            result.data = (bits - (np.abs(numbers(result)) > np.abs(numbers(src)))).view(result.data.dtype)
        return result

    def create_computed(self, values: np.ndarray, kind: Any, *operands: TensorHandle) -> TensorHandle:
        """For what is worked out elsewhere. A trace of NaNs needs to see the operands."""
        return rounded(values, kind)

    def get_bf16(self, value: float) -> TensorHandle:
        return rounded(np.array([value]), tl.bfloat16)

    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_clampf(self, arg: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
        larger, smaller = (np.fmax, np.fmin) if nans == ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(arg, low, larger), high, smaller)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return rounded(numbers(x).astype(np.float64) * numbers(y) + numbers(z), z.dtype.scalar)

    def create_exp2(self, arg: TensorHandle) -> TensorHandle:
        # The instruction flushes subnormal float32 results.
        exponents = np.where(arg.data < -126, -np.inf, arg.data) if arg.data.dtype == np.float32 else arg.data
        return TensorHandle(np.exp2(exponents), arg.dtype.scalar)

    def create_dot(
        self, lhs: TensorHandle, rhs: TensorHandle, start: TensorHandle, precision: Any, *_: Any
    ) -> TensorHandle:
        left, right = numbers(lhs), numbers(rhs)
        if lhs.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            left, right = truncate_to_tf32(left), truncate_to_tf32(right)
        wide = np.float32 if start.data.dtype == np.float16 else start.data.dtype
        return rounded(left.astype(wide, copy=False) @ right.astype(wide, copy=False) + start.data, start.dtype.scalar)
