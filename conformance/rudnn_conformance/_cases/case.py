"""A case: the small description from which a check's tensors are made."""

import dataclasses
import types
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from rudnn_conformance._cases.supports import DTYPE_NAMES

Described = TypeVar("Described")

DTYPES = {name: getattr(torch, name) for name in DTYPE_NAMES}


@dataclass(frozen=True, kw_only=True)
class Case:
    """Suites subclass this as frozen, keyword-only dataclasses.

    A field holds a number, string, bool, None, tuple or frozen dataclass. Its default is its plainest value:
    reports and replay tokens leave defaults out, so a default never changes once released.
    """

    seed: int = 0
    dtype: str = "float32"
    plan: tuple[tuple[str, int], ...] = ()  # launch plan fields to force on rudnn's own kernels
    statistical: bool = False  # the data is independent and random, so errors can be tested as a sample
    autotune: int = 0  # which configuration someone else's autotuned kernels take, counted round

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def strict_only(self) -> bool:
        """Whether a correct kernel of the relaxed class may fail this case, as when its scores overflow."""
        return False

    def traits(self) -> frozenset[str]:
        """What sets this case apart from a plain one, sizes aside. Failures are told apart by their traits."""
        found = set()
        for name, value in unusual_fields(self).items():
            if isinstance(value, str):
                found.add(f"{name}={value}")
            elif type(value) is not int:
                found.add(name)
        return frozenset(found - {"statistical"})

    def __str__(self) -> str:
        return _spell(self)


def unusual_fields(description: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    values = ((field, getattr(description, field.name)) for field in dataclasses.fields(description))
    return {field.name: value for field, value in values if value != field.default}


def _spell(value: Any) -> str:
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = ", ".join(f"{name}={_spell(item)}" for name, item in unusual_fields(value).items())
    return fields if isinstance(value, Case) else f"{type(value).__name__}({fields})"


def to_plain(value: Any) -> Any:
    """A description as JSON data."""
    if dataclasses.is_dataclass(value):
        return {name: to_plain(item) for name, item in unusual_fields(value).items()}
    return [to_plain(item) for item in value] if isinstance(value, tuple) else value


def from_plain(kind: type[Described], data: Any) -> Described:
    """The inverse of `to_plain`. Raises ValueError for data of another shape."""
    return _restore(kind, data)


def require_known_keys(keys: Iterable[str], known: Sequence[str]) -> None:
    """A misspelt key would leave its field at the default, and so describe another case."""
    for key in keys:
        if key not in known:
            raise ValueError(f"the key {key!r} is unknown; accepted are {', '.join(known)}")


def _restore(hint: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _restore_any(arguments, data)
    if origin is tuple and isinstance(data, list):
        hints = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        return tuple(_restore(item_hint, item) for item_hint, item in zip(hints, data, strict=True))
    if origin is typing.Literal and data in arguments:
        return data
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(data, dict):
        hints_by_name = typing.get_type_hints(hint)
        require_known_keys(data, [field.name for field in dataclasses.fields(hint)])
        try:
            return hint(**{name: _restore_field(name, hints_by_name[name], item) for name, item in data.items()})
        except TypeError as error:
            raise ValueError(f"these are not the fields of {hint.__name__}: {error}") from error
    if origin is None and isinstance(data, (int, float) if hint is float else hint):
        return data
    raise ValueError(f"expected {getattr(hint, '__name__', hint)}, got {data!r}")


def _restore_field(name: str, hint: Any, data: Any) -> Any:
    try:
        return _restore(hint, data)
    except ValueError as error:
        raise ValueError(f"in the field {name!r}: {error}") from error


def _restore_any(hints: tuple[Any, ...], data: Any) -> Any:
    reasons = []
    for hint in hints:
        try:
            return _restore(hint, data)
        except ValueError as error:
            reasons.append(str(error))
    raise ValueError("; ".join(reasons))
