"""Base classes for objects that live inside kernels, compiled or interpreted, at no run-time cost."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import triton
import triton.language as tl

from rudnn.runtime.cache_keys import rudnn_sources
from rudnn.runtime.internals import private_names
from rudnn.runtime.recipes.symbols import fixed

with private_names("its components"):
    from triton.language.core import _aggregate_type, base_value, constexpr_type
    from triton.runtime.jit import JITCallable

Function = TypeVar("Function")


def _traced(value: Any) -> Any:
    """The value as the compiler wants a field: a tensor, a component, a tuple of those, or a constant."""
    if isinstance(value, tl.tuple | tuple):
        items = [_traced(item) for item in value]  # Triton 3.6 leaves the types of nested tuples stale
        return tl.tuple(items, tl.tuple_type([item.type for item in items]))
    return value if isinstance(value, base_value) and not isinstance(value, Constant) else tl.constexpr(value)


def _plain(value: Any) -> Any:
    if isinstance(value, tl.tuple | tuple):
        return tuple(map(_plain, value))
    return value.value if isinstance(value, tl.constexpr) else fixed(value)


def builtin(function: Function) -> Function:
    """Let kernels call a plain Python function while they are traced. Unlike a jit function, it may return None."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


if TYPE_CHECKING:
    Value = Any
else:

    @builtin
    class Value:
        """Annotates anything a kernel can hold. Triton evaluates annotations, and refuses `typing.Any`."""


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function, updated=())(lambda *args, **kwargs: function(*args, **kwargs))


class _KernelObject(base_value):
    __triton_builtin__ = True
    __triton_aggregate__ = True
    hash_attrs: ClassVar[list[Any]]

    def __init_subclass__(cls) -> None:
        # Triton's disk cache keys a kernel by the source of these.
        methods = [member for _, member in inspect.getmembers(cls) if isinstance(member, JITCallable)]
        cls.hash_attrs = [rudnn_sources, *methods]
        if triton.knobs.runtime.interpret:
            # Under TRITON_INTERPRET=1, jit functions do not bind `self`.
            for name, member in list(vars(cls).items()):
                if isinstance(member, triton.KernelInterface):
                    setattr(cls, name, _as_method(member))

    def _set_name(self, builder: Any, name: str) -> None:
        """Values keep the names they were computed under."""


class Constant(_KernelObject):
    """Base of frozen dataclasses that are known at compile time: made in a kernel, or passed as `tl.constexpr`."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, _plain(value))

    @property
    def type(self) -> Any:
        return constexpr_type(self)

    def _flatten_ir(self, handles: list[Any]) -> None:
        """A constant has no run-time part."""


@dataclass_transform()
class Component(_KernelObject):
    """An immutable record with jit methods. Its annotated fields hold tensors, components, constants or None."""

    _field_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._field_names = (*cls._field_names, *inspect.get_annotations(cls))

    def __init__(self, *args: Any, _semantic: Any = None, **kwargs: Any) -> None:
        fields = dict(zip(self._field_names, args, strict=False), **kwargs)
        if len(args) + len(kwargs) != len(self._field_names) or fields.keys() != set(self._field_names):
            raise TypeError(f"{type(self).__name__} takes the fields {', '.join(self._field_names)}")
        for name, value in fields.items():
            if _semantic is not None:  # only the compiler passes it
                value = _traced(value)
            elif isinstance(value, tl.constexpr):
                value = value.value
            setattr(self, name, value)

    def replace(self, _semantic: Any = None, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return type(self)(**(vars(self) | changes), _semantic=_semantic)

    @classmethod
    def _get_instance(cls) -> Self:
        return object.__new__(cls)

    @property
    def type(self) -> Any:
        return _aggregate_type(self.__class__, [(name, getattr(self, name).type) for name in self._field_names])

    def _flatten_ir(self, handles: list[Any]) -> None:
        for name in self._field_names:
            getattr(self, name)._flatten_ir(handles)
