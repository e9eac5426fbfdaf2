"""Where each NaN came from. A new NaN gets the number of its origin as its payload, and hands that on.

The number travels in the value itself, so it passes through memory, later kernels and most of torch, and a NaN that is
selected away takes its number with it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from triton.runtime.interpreter import TensorHandle

from rudnn.runtime.internals import Patch
from rudnn.runtime.interpreter.arithmetic import numbers
from rudnn.runtime.interpreter.language import builder
from rudnn.runtime.interpreter.lines import SourceLine, kernel_frame, line_of
from rudnn.runtime.interpreter.memory import OwnedPointer

# The six bits after the quiet bit, which bfloat16 has too. Ordinary NaNs have none of them set, or all.
_ALL_SET = 63
_LOWEST_BIT = {"bf16": 0, "fp16": 3, "fp32": 16, "fp64": 45}
_WRITES = {"create_masked_store": 1, "create_atomic_rmw": 2}  # with the position of the value, which the mask follows
# Where two NaNs meet, the hardware keeps either payload. The earlier origin tells more.
_JOINING = {f"create_{name}" for name in ("fadd", "fsub", "fmul", "fdiv", "precise_divf", "fma")}


class Origin(NamedTuple):
    line: SourceLine
    loaded_from: str | None  # the argument that held the NaN already; None if this line computed it


class NanTrace:
    def __init__(self) -> None:
        self._origins: list[Origin] = []  # numbered from 1
        self._stored: dict[int, None] = {}

    @property
    def stored_any(self) -> bool:
        return bool(self._stored)

    def origins_of(self, nan: float) -> list[Origin]:
        """One, unless torch has wiped the payload. Then they are those of all the NaNs that kernels stored."""
        own = int(np.array(nan).view(np.uint64)) >> _LOWEST_BIT["fp64"] & _ALL_SET
        found = [own] if own in self._stored else self._stored
        return [self._origins[number - 1] for number in found if number]

    def patches(self) -> list[Patch]:
        names = (name for name in dir(builder) if name.startswith("create_"))
        return [(builder, name, functools.partial(self._traced, name, getattr(builder, name))) for name in names]

    def _traced(self, name: str, operation: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        result = operation(*operands, **options)
        if name in _WRITES:
            value, mask = operands[_WRITES[name] :][:2]
            if _has_payload(value):
                written = np.isnan(numbers(value)) & np.asarray(mask.data, bool)
                self._stored |= dict.fromkeys(np.unique(self._numbers_in(value)[written]).tolist())
        if _has_payload(result) and np.isnan(numbers(result)).any():
            self._mark(result, name, operands)
        return result

    def _mark(self, result: TensorHandle, name: str, operands: tuple[Any, ...]) -> None:
        # A matrix product keeps its operands' payloads. Other operations may wipe them.
        inherited = self._earliest(result.data.shape, () if name == "create_dot" else operands)
        kept = self._numbers_in(result)
        given = inherited if name in _JOINING else np.where(kept == 0, inherited, kept)
        is_nan = np.isnan(numbers(result))
        if (is_nan & (given == 0)).any():
            given = np.where(given == 0, self._number_of(_origin(name, operands)), given)
        bits, lowest = _bits(result), _LOWEST_BIT[result.dtype.scalar.name]
        payload = (given.astype(bits.dtype) | _ALL_SET + 1) << lowest  # with the quiet bit
        marked = bits & ~bits.dtype.type(_ALL_SET << lowest) | payload
        result.data = np.where(is_nan, marked, bits).view(result.data.dtype)

    def _earliest(self, shape: tuple[int, ...], operands: tuple[Any, ...]) -> np.ndarray:
        """For each cell of a result, the lowest number among its operands, or 0."""
        earliest = np.full(shape, _ALL_SET)
        for theirs in (self._numbers_in(operand) for operand in operands if _has_payload(operand)):
            ranked = np.where(theirs == 0, _ALL_SET, theirs)
            earliest = np.minimum(earliest, ranked if ranked.shape == shape else ranked.min())
        return earliest % _ALL_SET

    def _numbers_in(self, handle: TensorHandle) -> np.ndarray:
        """0 for a cell that is no NaN, or one without an origin."""
        found = (_bits(handle) >> _LOWEST_BIT[handle.dtype.scalar.name] & _ALL_SET).astype(int)
        return np.where(np.isnan(numbers(handle)) & (found <= len(self._origins)), found, 0)

    def _number_of(self, origin: Origin) -> int:
        if origin not in self._origins and len(self._origins) < _ALL_SET - 1:
            self._origins.append(origin)
        return self._origins.index(origin) + 1 if origin in self._origins else 0


def _origin(operation: str, operands: tuple[Any, ...]) -> Origin:
    line = line_of(kernel_frame())
    if operation != "create_masked_load":
        return Origin(line, None)
    kind = operands[0].dtype
    return Origin(line, kind.region.name if isinstance(kind, OwnedPointer) else "")


def _has_payload(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _LOWEST_BIT


def _bits(handle: TensorHandle) -> np.ndarray:
    return handle.data.view(f"u{handle.data.itemsize}")
