"""Logic, shifts and bit fields."""

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, bytes_of, decodes, dtype_of
from rudnn_conformance._devices.emulator.strand import Step

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)


@decodes(*_LOGIC)
def _logic(instruction: Instruction) -> Step:
    function = _LOGIC[instruction.name]
    return instruction.elementwise(function, *[instruction.kind] * (function.nin + 1))


@decodes("lop3")
def _truth_table(instruction: Instruction) -> Step:
    table = instruction.constant(instruction.operands.pop())

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return instruction.elementwise(apply, *["b32"] * 4)


@decodes("shl", "shr")
def _shift(instruction: Instruction) -> Step:
    # NumPy, like PTX, shifts everything out for a count past the width.
    shift, kind = np.left_shift if instruction.name == "shl" else np.right_shift, instruction.kind
    if not instruction.register(instruction.operands[2]):
        count = dtype_of(kind).type(min(instruction.constant(instruction.operands.pop()) % 2**32, 64))
        return instruction.elementwise(lambda a: shift(a, count), kind, kind)
    return instruction.elementwise(lambda a, by: shift(a, np.minimum(by, 64).astype(a.dtype)), kind, kind, "u32")


@decodes("shf")
def _funnel_shift(instruction: Instruction) -> Step:
    leftwards, wraps = instruction.require("l", "r") == "l", instruction.require("wrap", "clamp") == "wrap"

    def shift(low: np.ndarray, high: np.ndarray, by: np.ndarray) -> np.ndarray:
        both, by = high.astype(np.uint64) << 32 | low, by & 31 if wraps else np.minimum(by, 32)
        return (both << by >> 32 if leftwards else both >> by).astype(np.uint32)

    return instruction.elementwise(shift, *["b32"] * 4)


@decodes("bfe")
def _extract_field(instruction: Instruction) -> Step:
    width = 8 * bytes_of(instruction.kind)

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        above = width - np.minimum(start + length, width)
        return np.where(length == 0, 0, a << above >> above + start)

    return instruction.elementwise(extract, instruction.kind, instruction.kind, "u32", "u32")


@decodes("bfi")
def _insert_field(instruction: Instruction) -> Step:
    def insert(field: np.ndarray, into: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 0xFF).astype(into.dtype), (length & 0xFF).astype(into.dtype)
        mask = ~(~np.zeros_like(into) << length) << start
        return into & ~mask | field << start & mask

    return instruction.elementwise(insert, *[instruction.kind] * 3, "u32", "u32")


@decodes("prmt")
def _permute_bytes(instruction: Instruction) -> Step:
    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        picks = selector[:, None] >> _NIBBLES
        chosen = ((b.astype(np.uint64) << 32 | a)[:, None] >> 8 * (picks & 7)).astype(np.int8)
        return np.where(picks & 8, chosen >> 7, chosen).ravel()

    return instruction.elementwise(permute, *["b32"] * 4)


@decodes("popc")
def _count_ones(instruction: Instruction) -> Step:
    return instruction.elementwise(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", instruction.kind)


@decodes("clz")
def _count_leading_zeros(instruction: Instruction) -> Step:
    width = 8 * bytes_of(instruction.kind)
    return instruction.elementwise(lambda a: width - _bit_length(a), "u32", instruction.kind)


@decodes("bfind")
def _find_top_bit(instruction: Instruction) -> Step:
    width, as_shift = 8 * bytes_of(instruction.kind), instruction.option("shiftamt")

    def find(a: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, 2**32 - 1, width - length) if as_shift else length - 1

    return instruction.elementwise(find, "u32", instruction.kind)


@decodes("brev")
def _reverse(instruction: Instruction) -> Step:
    def reverse(a: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little")

    return instruction.elementwise(reverse, instruction.kind, instruction.kind)


def _bit_length(values: np.ndarray) -> np.ndarray:
    return np.array([value.bit_length() for value in values.tolist()], np.uint32)
