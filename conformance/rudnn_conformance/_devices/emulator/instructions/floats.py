"""Floating-point arithmetic.

An approximate instruction gives the correctly rounded result, unless the PTX manual promises far less than that:
then the result is cut to the bits that are promised, so that a kernel cannot pass on accuracy that a GPU lacks.
"""

from collections.abc import Callable

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, decodes
from rudnn_conformance._devices.emulator.formats import FORMATS, fma_float64, format_of, sum_to_odd, sum_towards_zero
from rudnn_conformance._devices.emulator.strand import Step

Function = Callable[..., np.ndarray]

_F32 = FORMATS["f32"]
_ELEVEN_BITS = FORMATS["tf32"]
_NATIVE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
}
_IN_FLOAT64: dict[str, Function] = _NATIVE | {  # each can be rounded again as if it were exact
    "add": sum_to_odd,
    "sub": lambda a, b: sum_to_odd(a, -b),
    "fma": lambda a, b, c: sum_to_odd(a * b, c),
}
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "div": lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b),
    "lg2": lambda x: _to_multiple(np.log2(x), 2.0**-22),
    "sin": lambda x: _to_multiple(np.sin(_reduced(x)), 2.0**-20),
    "cos": lambda x: _to_multiple(np.cos(_reduced(x)), 2.0**-20),
    "tanh": lambda x: _ELEVEN_BITS.round(np.tanh(x)),
}


@decodes(*(f"{name} float" for name in (*_IN_FLOAT64, *_APPROXIMATE, "mad")))
def _arithmetic(instruction: Instruction) -> Step:
    name, kind = instruction.name.replace("mad", "fma"), instruction.kind
    mode = instruction.option("rn", "rz", "rm", "rp", "approx", "full") or "rn"
    if mode == "approx":
        function = _rounded(_APPROXIMATE.get(name) or instruction.refuse(), kind, "rn")
        if kind == "f64" and "ftz" in instruction.modifiers:
            function = _composed(_upper_half, function, _upper_half)
    elif (name, mode, kind) == ("add", "rz", "f64"):  # as in libdevice's `round`
        function = sum_towards_zero
    elif name not in _IN_FLOAT64 or (kind == "f64" and mode != "rn"):
        instruction.refuse()
    elif mode in ("rn", "full") and kind in ("f32", "f64"):
        function = _NATIVE.get(name) or (_fma_float32 if kind == "f32" else fma_float64)
    else:
        function = _rounded(_rounding_down(name) if mode == "rm" else _IN_FLOAT64[name], kind, mode)
    return _on_values(instruction, function)


@decodes("min float", "max float")
def _extreme(instruction: Instruction) -> Step:
    largest, keeps_nan = instruction.name == "max", instruction.option("NaN")
    plain = (np.maximum if largest else np.minimum) if keeps_nan else (np.fmax if largest else np.fmin)

    def pick(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = plain(a, b)
        if np.count_nonzero(result) == len(result):
            return result
        return np.where(a == b, np.where(np.signbit(a) == largest, b, a), result)  # −0 is less than +0

    def pick_magnitude(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(np.signbit(a) ^ np.signbit(b), -1, 1).astype(a.dtype) * plain(np.abs(a), np.abs(b))

    if len(instruction.operands) != 3:
        instruction.refuse()
    by_magnitude = instruction.option("xorsign") and instruction.require("abs")
    return _on_values(instruction, pick_magnitude if by_magnitude else pick)


@decodes("neg float", "abs float", "copysign float")
def _sign(instruction: Instruction) -> Step:
    functions: dict[str, Function] = {"neg": np.negative, "abs": np.abs, "copysign": lambda a, b: np.copysign(b, a)}
    return _on_values(instruction, functions[instruction.name])


def _on_values(instruction: Instruction, function: Function) -> Step:
    """`function` takes and gives values that the instruction's format holds."""
    kind = instruction.kind
    floating = format_of(kind) or _F32
    if instruction.option("ftz"):
        function = _composed(floating.flush, function, floating.flush)
    if instruction.option("sat"):
        function = _composed(saturated, function)
    if instruction.option("relu"):
        function = _composed(rectified, function)
    if floating.bits < 32:
        function = _composed(floating.encode, function, floating.decode)
    return instruction.elementwise(function, *[kind] * len(instruction.operands))


def saturated(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, np.minimum(values, 1), 0)


def rectified(values: np.ndarray) -> np.ndarray:
    return np.where(values <= 0, 0, values)


def _composed(after: Function, function: Function, before: Function | None = None) -> Function:
    if before is None:
        return lambda *values: after(function(*values))
    return lambda *values: after(function(*map(before, values)))


def _rounded(function: Function, kind: str, mode: str) -> Function:
    floating = format_of(kind) or _F32

    def compute(*values: np.ndarray) -> np.ndarray:
        exact = function(*[value.astype(np.float64) for value in values])
        return floating.decode(floating.encode(exact, mode))

    return compute


def _rounding_down(name: str) -> Function:
    """In this mode alone, a sum that cancels is −0."""
    if name == "fma":
        return lambda a, b, c: -sum_to_odd(-a * b, -c)
    return (lambda a, b: -_IN_FLOAT64[name](-a, -b)) if name in ("add", "sub") else _IN_FLOAT64[name]


def _fma_float32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    # Rounding twice can go wrong only from a tie, and a tie ends in 28 zeros.
    if np.count_nonzero(total.view(np.uint64) << 36) < len(total):
        from_c = total - product
        if np.count_nonzero(from_c != c) or np.count_nonzero(total - from_c != product):
            total = sum_to_odd(product, c.astype(np.float64))
    return total.astype(np.float32)


def _reduced(angles: np.ndarray) -> np.ndarray:
    """An angle becomes a float32 number of turns, so the error grows with it."""
    return _F32.round(angles / (2 * np.pi)) * (2 * np.pi)


def _upper_half(values: np.ndarray) -> np.ndarray:
    """All that the fast reciprocals of a float64 read and write."""
    return (values.view(np.uint64) >> 32 << 32).view(np.float64)


def _to_multiple(values: np.ndarray, step: float) -> np.ndarray:
    return np.rint(values / step) * step
