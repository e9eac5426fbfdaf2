"""Where the elements of a tensor-core operand lie: in the registers of a warp group, or in shared memory.

Operands come out with K first, as `TensorCore.multiply` takes them. Registers come as (..., register, lane).
"""

from functools import lru_cache

import numpy as np

from rudnn_conformance._devices.emulator.errors import NotEmulatedError
from rudnn_conformance._devices.emulator.shared_memory import swizzled


def operand(elements: np.ndarray, rows: int) -> np.ndarray:
    """From (product, register, lane × element) to (K, product, warp, row). Lane 4r + c has part c of row r.

    The right operand lies as a left one of 8 rows, which are its columns.
    """
    products, registers, width = elements.shape
    halves = rows // 8
    split = elements.reshape(products, registers // halves, halves, 4, 8, width // 32)
    return split.transpose(1, 5, 0, 3, 2, 4).reshape(-1, products, 4, rows)


def accumulator(values: np.ndarray, rows: int, packed: bool) -> np.ndarray:
    """From (product, register, lane × element) to (product, warp, row, column)."""
    products, halves = len(values), rows // 8
    if packed:
        split = values.reshape(products, -1, halves, 4, 8, 4, 2).transpose(0, 3, 2, 4, 1, 5, 6)
    else:
        split = values.reshape(products, -1, halves, 2, 4, 8, 4).transpose(0, 4, 2, 5, 1, 6, 3)
    return split.reshape(products, 4, rows, -1)


def accumulator_registers(matrices: np.ndarray, packed: bool) -> np.ndarray:
    """The inverse of `accumulator`."""
    products, _, rows, _ = matrices.shape
    split = matrices.reshape(products, 4, rows // 8, 8, -1, 4, 2)
    order = (0, 4, 2, 1, 3, 5, 6) if packed else (0, 4, 2, 6, 1, 3, 5)
    return np.ascontiguousarray(split.transpose(order)).reshape(products, -1, 256 if packed else 128)


@lru_cache(maxsize=4096)
def described_chunks(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """The shared address of each 16 bytes of a wgmma operand: by row and then K, or by K and then row if transposed."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise NotEmulatedError("wgmma descriptors with a base offset")
    if not transposed:
        row, chunk = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * span + chunk * (leading if span == 16 else 16)
    else:
        k, chunk = np.ogrid[:16, : rows // 8]
        along_k, along_rows = (leading, stride) if span == 16 else (stride, leading)
        offsets = k // 8 * along_k + k % 8 * span + chunk // (span // 16) * along_rows + chunk % (span // 16) * 16
    return swizzled(start + offsets, span).ravel()
