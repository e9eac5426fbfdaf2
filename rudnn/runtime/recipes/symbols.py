"""Integers that may differ at the next call. Arithmetic on them is written down, and so is every decision."""

import operator
from collections.abc import Callable
from typing import Any


class UnrecordableError(Exception):
    """The host code did something that a recipe cannot repeat. Such calls run it directly."""


class Arithmetic:
    """The lines that compute a recipe's numbers, and that return None where the host code would decide otherwise."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.is_open = True
        self._symbols: dict[str, Symbol] = {}
        self._conditions: set[str] = set()

    def inputs(self, numbers: tuple[Any, ...], varying: frozenset[int]) -> list["Symbol | int"]:
        """A call's numbers, each an int or a tuple of them, in one list. Those at the `varying` places are symbols."""
        flat: list[Symbol | int] = []
        for index, item in enumerate(numbers):
            values, start = item if isinstance(item, tuple) else (item,), len(flat)
            flat += [Symbol(self, f"n{at}", n) if at in varying else n for at, n in enumerate(values, start)]
            if varying.isdisjoint(range(start, len(flat))):
                self.require(f"numbers[{index}] == {tuple(values) if values is item else item}")
                continue
            names = "".join(f"n{at}{', ' * (values is item)}" for at in range(start, len(flat)))
            self._write(f"{names} = numbers[{index}]")
            for at, number in enumerate(values, start):
                if at not in varying:
                    self.require(f"n{at} == {number}")
        return flat

    def number(self, expression: str, value: int) -> "Symbol | int":
        if expression not in self._symbols:
            symbol = self._symbols[expression] = Symbol(self, f"e{len(self._symbols)}", value)
            self._write(f"{symbol.name} = {expression}")
        return self._symbols[expression].simplest()

    def require(self, condition: str, holds: bool = True) -> bool:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self._write(f"if {'not ' if holds else ''}({condition}): return None")
        return holds

    def _write(self, line: str) -> None:
        if not self.is_open:
            raise RuntimeError("a number outlived its recording: something cached it without `interned`")
        self.lines.append(line)


def _operation(sign: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    """The method and its reflection."""

    def apply(arithmetic: Arithmetic, left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return _inexact(function, left, right)
        left, right = simplest(left), simplest(right)
        if type(left) is not Symbol and type(right) is not Symbol:
            return function(left, right)
        if type(right) is int and right == neutral:
            return left
        if type(left) is int and left == neutral and sign in "+*|":
            return right
        if sign == "*" and any(type(side) is int and side == 0 for side in (left, right)):
            return 0
        expression, value = f"{spelled(left)} {sign} {spelled(right)}", function(value_of(left), value_of(right))
        return arithmetic.require(expression, value) if type(value) is bool else arithmetic.number(expression, value)

    return (
        lambda self, other: apply(self.arithmetic, self, other),
        lambda self, other: apply(self.arithmetic, other, self),
    )


def _inexact(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        return NotImplemented
    return function(fixed(left), fixed(right))


class Symbol:
    """Passes for an int. It is not one, so nothing can read its value without making it a condition of the recipe."""

    __slots__ = ("arithmetic", "is_fixed", "name", "value")
    __hash__ = None  # type: ignore[assignment]  # a cache would hand it to a later call

    def __init__(self, arithmetic: Arithmetic, name: str, value: int) -> None:
        self.arithmetic, self.name, self.value, self.is_fixed = arithmetic, name, value, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def simplest(self) -> "Symbol | int":
        return self.value if self.is_fixed else self

    def __index__(self) -> int:
        self.is_fixed = self.arithmetic.require(f"{self.name} == {self.value}")
        return self.value

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __repr__(self) -> str:
        return repr(int(self))

    def __truediv__(self, other: Any) -> Any:
        return _inexact(operator.truediv, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _inexact(operator.truediv, other, self)

    def __pow__(self, other: Any) -> Any:
        return _inexact(operator.pow, self, other)

    def bit_length(self) -> int:
        self.arithmetic.require(f"{self.name}.bit_length() == {self.value.bit_length()}")
        return self.value.bit_length()

    __add__, __radd__ = _operation("+", operator.add, 0)
    __sub__, __rsub__ = _operation("-", operator.sub, 0)
    __mul__, __rmul__ = _operation("*", operator.mul, 1)
    __floordiv__, __rfloordiv__ = _operation("//", operator.floordiv, 1)
    __mod__, __rmod__ = _operation("%", operator.mod)
    __or__, __ror__ = _operation("|", operator.or_, 0)
    __and__, __rand__ = _operation("&", operator.and_)
    __lshift__, __rlshift__ = _operation("<<", operator.lshift, 0)
    __rshift__, __rrshift__ = _operation(">>", operator.rshift, 0)
    __lt__, __gt__ = _operation("<", operator.lt)
    __le__, __ge__ = _operation("<=", operator.le)
    __eq__, __ne__ = _operation("==", operator.eq)[0], _operation("!=", operator.ne)[0]


def simplest(number: Any) -> Any:
    return number.simplest() if type(number) is Symbol else number


def fixed(value: Any) -> Any:
    """The value with plain ints for its symbols, also within tuples. The recipe then serves only those ints."""
    if type(value) is Symbol:
        return int(value)
    if not isinstance(value, tuple):
        return value
    items = [fixed(item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def value_of(number: Any) -> Any:
    """For the recorder alone, which must itself require whatever it concludes from the value."""
    return number.value if type(number) is Symbol else number


def spelled(number: Any) -> str:
    number = simplest(number)
    return number.name if type(number) is Symbol else str(operator.index(number))
