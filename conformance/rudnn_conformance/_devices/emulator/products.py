"""What mma and wgmma share: the shape and types of a product, and results that are not there yet."""

import re
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rudnn_conformance._devices.emulator import fragments
from rudnn_conformance._devices.emulator.decoding import Instruction, dtype_of, items_of
from rudnn_conformance._devices.emulator.formats import FORMATS, fma_float64
from rudnn_conformance._devices.emulator.tensor_core import TensorCore


@dataclass(frozen=True)
class Form:
    target: str
    rows: int  # of one warp
    columns: int
    depth: int
    result: str
    a: str
    b: str
    saturates: bool

    @classmethod
    def of(cls, instruction: Instruction) -> "Form":
        shape = re.search(r"m(\d+)n(\d+)k(\d+)", instruction.opcode) or instruction.refuse()
        for word in ("sync", "aligned", shape[0]):
            instruction.require(word)
        rows, columns, depth = map(int, shape.groups())
        result, a, b, *start = instruction.kinds
        if start not in ([], [result]) or result not in ("f16", "f32", "f64", "s32"):
            instruction.refuse()
        saturates = bool(instruction.option("satfinite"))
        return cls(instruction.target, min(rows, 16), columns, depth, result, a, b, saturates)

    @property
    def flops_per_warp(self) -> int:
        return 2 * self.rows * self.columns * self.depth

    def matrices(self, registers: np.ndarray) -> np.ndarray:
        return fragments.accumulator(values_in(registers, self.result), self.rows, self.result == "f16")

    def registers(self, matrices: np.ndarray) -> np.ndarray:
        packed = self.result == "f16"
        return fragments.accumulator_registers(matrices.astype(np.float16) if packed else matrices, packed)

    def multiply(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        """c + aᵀ b, for a of (K, ..., M), b of (K, ..., N) and c of (..., M, N)."""
        if self.result == "s32":
            total = c + np.moveaxis(a, 0, -1).astype(np.int64) @ np.moveaxis(b, 0, -2)
            return (np.clip(total, -(2**31), 2**31 - 1) if self.saturates else total).astype(np.int32)
        if self.result == "f64":
            for left, right in zip(a, b, strict=True):
                c = fma_float64(left[..., None], right[..., None, :], c)
            return c
        core = TensorCore.of(self.target, FORMATS[self.a], FORMATS[self.b], FORMATS[self.result])
        return core.multiply(np.ascontiguousarray(a), np.ascontiguousarray(b), c)


class Product(Protocol):
    def registers(self) -> np.ndarray: ...


class Promise:
    """Stands in a register for part of a product's result. Instructions read registers through `view`."""

    __slots__ = ("index", "product")

    def __init__(self, product: Product, index: int) -> None:
        self.product, self.index = product, index

    def view(self, dtype: np.dtype) -> np.ndarray:
        return self.product.registers()[self.index].view(dtype)


class HalfOfPromise:
    """LLVM unpacks and repacks float16 accumulators while their product is in flight, which ptxas undoes."""

    def __init__(self, whole: Promise, half: int) -> None:
        self.whole, self.half = whole, half

    def view(self, dtype: np.dtype) -> np.ndarray:
        return self.whole.view(dtype)[self.half :: 2].copy()

    @classmethod
    def joined(cls, low: object, high: object) -> Promise | None:
        if isinstance(low, cls) and isinstance(high, cls) and (low.whole, low.half, high.half) == (high.whole, 0, 1):
            return low.whole
        return None


def values_in(raw: np.ndarray, kind: str) -> np.ndarray:
    elements = np.ascontiguousarray(raw).view(dtype_of(kind))
    return FORMATS[kind].decode(elements) if kind in FORMATS else elements


def register_names(instruction: Instruction, operand: str) -> list[str]:
    """A constant stays as it is written, and so names no register."""
    return [(instruction.register(item) or (item,))[0] for item in items_of(operand)]
