"""Integer arithmetic, which wraps."""

from collections.abc import Callable

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, decodes, dtype_of
from rudnn_conformance._devices.emulator.strand import LANES, Step, Strand

_CARRY = "carry flag"
_PLAIN = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs}


@decodes(*_PLAIN)
def _plain(instruction: Instruction) -> Step:
    if "cc" in instruction.modifiers:
        return _with_carry(instruction)
    function, kind = _PLAIN[instruction.name], instruction.kind
    if instruction.option("relu"):
        return instruction.elementwise(lambda a, b: np.maximum(function(a, b), 0), kind, kind, kind)
    return instruction.elementwise(function, kind, *[kind] * function.nin)


@decodes("mul", "mad")
def _multiply(instruction: Instruction) -> Step:
    if "cc" in instruction.modifiers:
        return _with_carry(instruction)
    kind = instruction.kind
    product, result = _product(instruction)
    if instruction.name == "mul":
        return instruction.elementwise(product, result, kind, kind)
    return instruction.elementwise(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


def _product(instruction: Instruction) -> tuple[Callable[..., np.ndarray], str]:
    kind, part = instruction.kind, instruction.require("lo", "hi", "wide")
    bits, dtype = int(kind[1:]), dtype_of(kind)
    if part == "lo":
        return np.multiply, kind
    doubled = f"{kind[0]}{2 * bits}"
    wide = dtype_of(doubled) if bits < 64 else np.dtype(object)
    if part == "wide":
        return lambda a, b: np.multiply(a, b, dtype=wide), doubled
    return lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(dtype), kind


@decodes("div", "rem")
def _divide(instruction: Instruction) -> Step:
    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        left = np.fmod(a, b)  # with the sign of a, as the quotient is cut towards zero
        result = left if instruction.name == "rem" else (a - left) // b
        return np.where(b == 0, ~np.zeros_like(a), result)  # unspecified, and all ones on these GPUs

    return instruction.elementwise(divide, *[instruction.kind] * 3)


@decodes("addc", "subc", "madc")
def _with_carry(instruction: Instruction) -> Step:
    operation, takes_carry, gives_carry = instruction.name[:3], len(instruction.name) == 4, instruction.option("cc")
    kind, raw = instruction.kind, f"u{instruction.kind[1:]}"
    product = _product(instruction)[0] if operation == "mad" else None
    write = instruction.destination(instruction.operands[0], kind)
    *firsts, last = (instruction.source(operand, kind) for operand in instruction.operands[1:])
    no_carry = np.zeros(LANES, bool)

    def step(strand: Strand) -> None:
        a = (product(*[read(strand) for read in firsts]) if product else firsts[0](strand)).view(dtype_of(raw))
        b, before = last(strand).view(a.dtype), strand.registers.get(_CARRY, no_carry)
        carry = before if takes_carry else no_carry
        if operation == "sub":
            result, out = a - b - carry, (a < b) | (carry & (a == b))
        else:
            result = a + b + carry
            out = (result < a) | (carry & (result == a))
        write(strand, result)
        if gives_carry:
            strand.registers[_CARRY] = np.where(strand.active, out, before)

    return step
