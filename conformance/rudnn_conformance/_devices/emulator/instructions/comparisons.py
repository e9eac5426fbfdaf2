"""Comparing and selecting."""

from collections.abc import Callable

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, decodes
from rudnn_conformance._devices.emulator.formats import format_of
from rudnn_conformance._devices.emulator.strand import Step, Strand

Comparison = Callable[[np.ndarray, np.ndarray], np.ndarray]

_ORDERED: dict[str, Comparison] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_FLOAT: dict[str, Comparison] = _ORDERED | {
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_INTEGER = _ORDERED | {"ne": np.not_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_CLASSES = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
_COMBINATIONS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@decodes("setp")
def _set_predicate(instruction: Instruction) -> Step:
    kind, compare = instruction.kind, _comparison(instruction)
    combine = _COMBINATIONS.get(instruction.option(*_COMBINATIONS))
    targets = instruction.operands[0].split("|")
    if len(targets) == 1 and not combine:
        return instruction.elementwise(compare, "pred", kind, kind)
    writes = [instruction.destination(target.strip(), "pred") for target in targets]
    a, b = (instruction.source(operand, kind) for operand in instruction.operands[1:3])
    other = instruction.source(instruction.operands[-1], "pred") if combine else None

    def step(strand: Strand) -> None:
        holds = compare(a(strand), b(strand))
        results = [holds[0::2].copy(), holds[1::2].copy()] if kind.endswith("x2") else [holds, ~holds]
        if combine and other:
            results = [combine(result, other(strand)) for result in results]
        for write, result in zip(writes, results, strict=False):
            write(strand, result)

    return step


def _comparison(instruction: Instruction) -> Comparison:
    if not (floating := format_of(instruction.kind)):
        return _INTEGER[instruction.require(*_INTEGER)]
    compare, flushes = _FLOAT[instruction.require(*_FLOAT)], instruction.option("ftz")
    if floating.bits >= 32 and not flushes:
        return compare

    def values(raw: np.ndarray) -> np.ndarray:
        return floating.flush(floating.decode(raw)) if flushes else floating.decode(raw)

    return lambda a, b: compare(values(a), values(b))


@decodes("testp")
def _classify(instruction: Instruction) -> Step:
    return instruction.elementwise(_CLASSES[instruction.require(*_CLASSES)], "pred", instruction.kind)


@decodes("selp")
def _select(instruction: Instruction) -> Step:
    def select(a: np.ndarray, b: np.ndarray, first: np.ndarray) -> np.ndarray:
        return np.where(first, a, b)

    return instruction.elementwise(select, *[instruction.kind] * 3, "pred")
