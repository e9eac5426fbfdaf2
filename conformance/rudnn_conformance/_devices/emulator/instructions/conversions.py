"""cvt, between any two types, and cvta."""

from collections.abc import Callable

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, decodes, dtype_of
from rudnn_conformance._devices.emulator.formats import FORMATS, Format, format_of
from rudnn_conformance._devices.emulator.instructions.floats import rectified, saturated
from rudnn_conformance._devices.emulator.instructions.memory import LOCAL_WINDOW
from rudnn_conformance._devices.emulator.strand import Step

Conversion = Callable[[np.ndarray], np.ndarray]

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes("cvt")
def _convert(instruction: Instruction) -> Step:
    to, of = instruction.kinds
    stages = _stages(instruction, to, of)

    def convert(values: np.ndarray) -> np.ndarray:
        for stage in stages:
            values = stage(values)
        return values

    def convert_pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        both = np.empty(2 * len(low), low.dtype)
        both[0::2], both[1::2] = low, high
        return convert(both)

    if len(instruction.operands) == 3:
        return instruction.elementwise(convert_pair, to, of, of)
    return instruction.elementwise(convert, to, of)


def _stages(instruction: Instruction, to: str, of: str) -> list[Conversion]:
    target, origin, dtype = format_of(to), format_of(of), dtype_of(to)
    flushes, saturates = instruction.option("ftz"), instruction.option("sat")
    if not origin and not target:
        return [lambda values: _clamped(values, dtype) if saturates else values.astype(dtype)]
    stages: list[Conversion] = [origin.decode if origin else _as_float64(to)]
    if flushes and of == "f32":
        stages.append(FORMATS["f32"].flush)
    if whole := instruction.option(*_TO_WHOLE):
        stages.append(_TO_WHOLE[whole])
    if not target:
        return [*stages, lambda values: _to_integer(values, dtype)]
    if saturates:
        stages.append(saturated)
    if instruction.option("relu"):
        stages.append(rectified)
    stages.append(_encoder(instruction, target))
    if flushes and to == "f32":
        stages.append(lambda raw: target.flush(target.decode(raw)))
    return stages


def _encoder(instruction: Instruction, target: Format) -> Conversion:
    mode, finite = instruction.option("rn", "rna", "rz", "rm", "rp") or "rn", bool(instruction.option("satfinite"))
    if target.bits == 64 and mode != "rn":
        instruction.refuse()
    return lambda values: target.encode(values, mode, saturate=finite)


def _as_float64(to: str) -> Conversion:
    def convert(integers: np.ndarray) -> np.ndarray:
        if integers.itemsize == 8 and to != "f64":  # rounded to odd, so that the second rounding is the only one
            odd = integers >> 11 << 11 | (integers & 0x7FF != 0).astype(integers.dtype) << 11
            integers = np.where(np.abs(integers.astype(np.float64)) >= 2.0**53, odd, integers)
        return integers.astype(np.float64)

    return convert


def _clamped(integers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    to, of = np.iinfo(dtype), np.iinfo(integers.dtype)
    return np.clip(integers, max(to.min, of.min), min(to.max, of.max)).astype(dtype)


def _to_integer(whole: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Clamped to the type. NaN gives 0, but only the top bit if either type has 64 bits."""
    limits, wide = np.iinfo(dtype), whole.astype(np.float64)
    result = np.maximum(wide, limits.min).astype(dtype)
    result[wide >= float(limits.max)] = limits.max
    result[np.isnan(wide)] = (limits.min or 1 << limits.bits - 1) if 8 in (dtype.itemsize, whole.itemsize) else 0
    return result


@decodes("cvta")
def _convert_address(instruction: Instruction) -> Step:
    start = LOCAL_WINDOW if instruction.require("global", "param", "const", "local") == "local" else 0
    move = np.subtract if instruction.option("to") else np.add
    return instruction.elementwise(lambda address: move(address, start), instruction.kind, instruction.kind)
