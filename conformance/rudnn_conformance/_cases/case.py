"""A case: the small description from which a check's tensors are made."""

import dataclasses
import inspect
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import torch

from rudnn_conformance._cases.supports import DTYPE_NAMES
from rudnn_conformance._plain import field_types, unusual_fields

DTYPES = {name: getattr(torch, name) for name in DTYPE_NAMES}

_SCALARS = (int, float, str, bool, NoneType)
_ACCEPTED = (
    "A case's field needs a plain default, and holds an int, float, str, bool, None, a Literal or union of those, "
    "a tuple such as tuple[int, ...], or one kind of frozen dataclass. Hold a name in place of a type or an enum, "
    "and make tensors from the seed."
)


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


def _spell(value: Any) -> str:
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = ", ".join(f"{name}={_spell(item)}" for name, item in unusual_fields(value).items())
    return fields if isinstance(value, Case) else f"{type(value).__name__}({fields})"


def require_replayable(case_type: type[Case]) -> None:
    """Raise TypeError unless cases of this type come back unchanged from a replay token."""
    if not (isinstance(case_type, type) and issubclass(case_type, Case)):
        raise TypeError(f"a case type must be a subclass of Case, not {case_type!r}")
    own = {name for kind in case_type.__mro__ if kind is not Case for name in inspect.get_annotations(kind)}
    for name in own & set(dir(Case)) - {"seed", "dtype", "statistical"}:
        raise TypeError(f"{case_type.__name__}.{name}: every case has that name already, so choose another")
    _require_plain_fields(case_type, ())


def _require_plain_fields(kind: type, outer: tuple[type, ...]) -> None:
    if "__dataclass_fields__" not in vars(kind) and inspect.get_annotations(kind):
        raise TypeError(f"{kind.__name__} must be decorated with @dataclass(frozen=True, kw_only=True)")
    try:
        hints = field_types(kind)
    except NameError as error:
        name = next((field.name for field in dataclasses.fields(kind) if str(error.name) in str(field.type)), "")
        raise TypeError(f"{kind.__name__}.{name}: {error} at the top level of its module. {_ACCEPTED}") from error
    for field in dataclasses.fields(kind):
        if not _is_plain(hints[field.name], (*outer, kind)):
            fault = f"has the type {inspect.formatannotation(hints[field.name])}"
        elif field.default_factory is not dataclasses.MISSING or not field.init:
            fault = "has a default_factory" if field.init else "has init=False"
        elif field.default is dataclasses.MISSING and not outer:
            fault = "has no default"
        else:
            continue
        raise TypeError(f"{kind.__name__}.{field.name} {fault}, so its cases cannot be replayed. {_ACCEPTED}")


def _is_plain(hint: Any, outer: tuple[type, ...]) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return all(type(value) in _SCALARS for value in arguments)
    if origin in (Union, UnionType) and sum(map(dataclasses.is_dataclass, arguments)) > 1:
        return False  # JSON does not say which of them it holds
    if origin in (tuple, Union, UnionType):
        return bool(arguments) and all(item is ... or _is_plain(item, outer) for item in arguments)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if hint not in outer:
            _require_plain_fields(hint, outer)
        return hint.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return hint in _SCALARS
