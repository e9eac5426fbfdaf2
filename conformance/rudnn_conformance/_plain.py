"""Frozen dataclasses as JSON data and back, with the standard library alone. Fields at their default are left out.

A case must come back exactly, so it keeps every digit, and an unknown key is an error.
A run record (`record=True`) is strict JSON that other releases and tools read and write. It has nine digits to a number
and NaN and the infinities as text. Unknown keys are ignored, and 2 and 2.0 stand for each other.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

Described = TypeVar("Described")


def unusual_fields(description: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    values = ((field, getattr(description, field.name)) for field in dataclasses.fields(description))
    return {field.name: value for field, value in values if value != field.default}


def to_plain(value: Any, *, record: bool = False) -> Any:
    if dataclasses.is_dataclass(value):
        value = {name: item for name, item in unusual_fields(value).items() if item != {}}
    if isinstance(value, dict):
        return {name: to_plain(item, record=record) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(item, record=record) for item in value]
    if record and isinstance(value, float):
        # Nine digits hold any float32, and parse much faster than seventeen.
        return float(f"{value:.9g}") if math.isfinite(value) else str(float(value))
    return value


def from_plain(kind: type[Described], data: Any, *, record: bool = False) -> Described:
    """The inverse of `to_plain`. Data of another shape raises a ValueError that names the field."""
    return _restore(kind, data, "", record)


def require_known_keys(keys: Iterable[str], known: Sequence[str]) -> None:
    """A misspelt key would leave its field at the default, and so describe another case."""
    for key in keys:
        if key not in known:
            raise ValueError(f"the key {key!r} is unknown; accepted are {', '.join(known)}")


@cache
def field_types(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _restore(hint: Any, data: Any, path: str, record: bool) -> Any:
    if type(data) is hint:
        return data
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return _restore_any(arguments, data, path, record)
    if origin is Literal and data in arguments:
        return data
    if origin is dict and isinstance(data, dict):
        return {name: _restore(arguments[1], item, f"{path}.{name}", record) for name, item in data.items()}
    if origin is tuple and isinstance(data, list):
        hints = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        if len(hints) == len(data):
            return tuple(_restore(hints[index], item, f"{path}[{index}]", record) for index, item in enumerate(data))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(data, dict):
        return _restore_fields(hint, data, path, record)
    if not record and hint in (int, float) and isinstance(data, int):
        return data
    if record and hint is float and (type(data) is int or data in ("inf", "-inf", "nan")):
        return float(data)
    if record and hint is int and type(data) is float and data.is_integer():
        return int(data)
    expected = f"one of {', '.join(map(repr, arguments))}" if origin is Literal else hint if origin else hint.__name__
    raise _error(path, f"expected {expected}, got {data!r:.60}")


def _restore_fields(kind: type, data: dict[str, Any], path: str, record: bool) -> Any:
    hints = field_types(kind)
    values = {name: _restore(hints[name], data[name], f"{path}.{name}", record) for name in data if name in hints}
    try:
        if not record:
            require_known_keys(data, list(hints))
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise _error(path, str(error)) from error


def _restore_any(hints: tuple[Any, ...], data: Any, path: str, record: bool) -> Any:
    if data is None and NoneType in hints:
        return None
    reasons = []
    for hint in (hint for hint in hints if hint is not NoneType):
        try:
            return _restore(hint, data, path, record)
        except ValueError as error:
            reasons.append(str(error))
    raise ValueError("; ".join(reasons))


def _error(path: str, reason: str) -> ValueError:
    return ValueError(f"in the field {path.removeprefix('.')!r}: {reason}" if path else reason)
