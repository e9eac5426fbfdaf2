"""What the host code gets in place of tensors while it is recorded. Views cost a replay nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rudnn.runtime.recipes.layouts import Layout
from rudnn.runtime.recipes.script import Buffer, Script, Source, varies
from rudnn.runtime.recipes.symbols import UnrecordableError, simplest, spelled

ALIGNMENT = 16  # a recipe knows an address's remainder by this, and which arguments share it

_NO_DATA = torch.empty(0, device="meta")
_ORDERS = {torch.contiguous_format: None, torch.channels_last: (0, 2, 3, 1)}


class Placeholder(torch.Tensor):
    """A tensor that a step of the replay returns. Nothing is known of it, so it can only be passed on."""

    _script: Script
    _name: str

    @classmethod
    def named(cls, script: Script, name: str) -> Any:
        made = torch.Tensor._make_subclass(cls, _NO_DATA)
        made._script, made._name = script, name
        return made

    def spelled(self) -> str:
        return self._name

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Each replay calls it. The list is closed, since others may return a value, or draw random numbers."""
        name, first = getattr(function, "__name__", ""), args[0]
        if name == "empty_like" and isinstance(first, View):
            return first.empty_like(**kwargs or {})
        in_place = name in ("__setitem__", "copy_", "fill_", "random_", "zero_")
        if not (in_place or name in ("__ne__", "ne", "sum")) or not isinstance(first, Placeholder):
            raise UnrecordableError(f"torch's {name}, or a question to a tensor that is not yet known")
        if needs_gradient((*args, *(kwargs or {}).values())):
            raise UnrecordableError(f"{name} of a tensor that needs a gradient")
        result = first._script.call(function, args, kwargs or {})
        return first if in_place else Placeholder.named(first._script, result)


class _Shape(tuple):
    """`torch.Size` would read its symbols."""

    def __getitem__(self, index: Any) -> Any:
        return _Shape(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def numel(self) -> Any:
        return math.prod(self)


class _Address:
    def __init__(self, remainder: Any, origin: str) -> None:
        self._remainder, self._origin = remainder, origin

    def __mod__(self, divisor: int) -> Any:
        if ALIGNMENT % divisor:
            raise UnrecordableError(f"an address modulo {divisor}")
        return self._remainder % divisor

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, _Address) and self._origin and other._origin):
            raise UnrecordableError("addresses are compared, and not those at which two arguments start")
        return self._origin == other._origin

    __hash__ = None  # type: ignore[assignment]
    __bool__ = None


def _sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], Sequence) else given


def _known(fact: Callable[["View"], Any]) -> Any:
    return property(fact)


class View(Placeholder):
    """A tensor whose layout is known, in terms of the call's numbers. Its methods are those of torch's."""

    _buffer: Buffer
    _layout: Layout
    _dtype: torch.dtype
    _shape: Any
    _is_whole: bool

    @staticmethod
    def of(script: Script, buffer: Buffer) -> "View":
        script.buffers.append(buffer)
        view = View._new(script, buffer, Layout(buffer.shape, buffer.strides), buffer.dtype)
        view._is_whole = True
        return view

    @staticmethod
    def _new(script: Script, buffer: Buffer, layout: Layout, dtype: torch.dtype) -> "View":
        if not all(size > 0 for size in layout.shape):
            raise UnrecordableError("an empty tensor")
        view = View.named(script, buffer.name)
        layout = Layout(tuple(map(simplest, layout.shape)), tuple(map(simplest, layout.strides)), layout.offset)
        view._buffer, view._layout, view._dtype, view._is_whole = buffer, layout, dtype, False
        view._shape = _Shape(layout.shape) if varies(layout[:2]) else torch.Size(layout.shape)
        return view

    def _as(self, layout: Layout, dtype: torch.dtype | None = None) -> Any:
        if self._buffer.needs_gradient:
            raise UnrecordableError("a view that autograd must see")
        return View._new(self._script, self._buffer, layout, dtype or self._dtype)

    def _allocated(self, layout: Layout, dtype: torch.dtype | None) -> Any:
        name = f"b{len(self._script.buffers)}"
        return View.of(self._script, Buffer(name, dtype or self._dtype, self.device, layout.shape, layout.strides))

    def spelled(self) -> str:
        script, (shape, strides, offset) = self._script, self._layout
        self._buffer.used_as_tensor = True
        if self._is_whole:
            return self._name
        return (
            f"{script.constant(_view_of)}(*{script.spell((Source(self._name), self._dtype, shape, strides, offset))})"
        )

    def as_only_result(self) -> "View":
        """If it is a view of all of a buffer that only kernels touch, the replay allocates that with this layout."""
        buffer, layout = self._buffer, self._layout
        is_free = not (buffer.is_given or buffer.used_as_tensor) and buffer.dtype == self._dtype
        if is_free and layout.offset == 0 and layout.span() == Layout(buffer.shape, buffer.strides).span():
            buffer.shape, buffer.strides, self._is_whole = layout.shape, layout.strides, True
        return self

    def address(self) -> Source:
        self._buffer.used_as_address = True
        return Source(f"{self._name}_address + {spelled(self._layout.offset * self.itemsize)}".removesuffix(" + 0"))

    shape = _known(lambda self: self._shape)
    ndim = _known(lambda self: len(self._shape))
    dtype = _known(lambda self: self._dtype)
    itemsize = _known(lambda self: self._dtype.itemsize)
    device = _known(lambda self: self._buffer.device)
    is_cpu = _known(lambda self: self._buffer.device.type == "cpu")
    is_cuda = _known(lambda self: self._buffer.device.type == "cuda")
    layout = _known(lambda self: torch.strided)
    is_nested = _known(lambda self: False)
    requires_grad = _known(lambda self: self._buffer.needs_gradient)
    mT = _known(lambda self: self.transpose(-2, -1))
    T = _known(lambda self: self.permute(*reversed(range(self.ndim))))

    def __len__(self) -> int:
        return int(self._shape[0])

    def dim(self) -> int:
        return len(self._shape)

    def numel(self) -> Any:
        return math.prod(self._shape)

    def stride(self, dim: Any = None) -> Any:
        return self._layout.strides if dim is None else self._layout.strides[dim]

    def element_size(self) -> int:
        return self._dtype.itemsize

    def is_floating_point(self) -> bool:
        return self._dtype.is_floating_point

    def is_contiguous(self) -> bool:  # type: ignore[override]
        return self._layout.is_contiguous()

    def data_ptr(self) -> Any:
        buffer, offset = self._buffer, self._layout.offset
        origin = "" if varies(offset) or offset else buffer.origin
        return _Address(buffer.misalignment + offset * self._dtype.itemsize, origin)

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        return self._as(self._layout.indexed(index)) if index else self

    def permute(self, *order: Any) -> Any:
        return self._as(self._layout.permuted(_sizes(order)))

    def transpose(self, first: int, second: int) -> Any:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def squeeze(self, dim: int) -> Any:  # type: ignore[override]
        return self.select(dim, 0) if self._shape[dim] == 1 else self

    def select(self, dim: int, index: int) -> Any:  # type: ignore[override]
        return self[(*[slice(None)] * self._layout.axis(dim), index)]

    def unbind(self, dim: int = 0) -> Any:
        return tuple(self.select(dim, index) for index in range(self._shape[dim]))

    def expand(self, *sizes: Any) -> Any:  # type: ignore[override]
        return self._as(self._layout.expanded(_sizes(sizes)))

    def expand_as(self, other: torch.Tensor) -> Any:
        return self.expand(other.shape)

    def as_strided(self, size: Any, stride: Any) -> Any:  # type: ignore[override]
        return self._as(Layout(tuple(size), tuple(stride), self._layout.offset))

    def view(self, *sizes: Any) -> Any:
        if sizes and isinstance(sizes[0], torch.dtype):
            return self._retyped(sizes[0])
        layout = self._layout.viewed(self._layout.completed(_sizes(sizes)))
        if layout is None:
            raise UnrecordableError("a view that strides cannot express")
        return self._as(layout)

    def _retyped(self, dtype: torch.dtype) -> Any:
        (shape, strides, offset), parts = self._layout, self._dtype.itemsize // dtype.itemsize
        if parts == 1:
            return self._as(self._layout, dtype)
        if parts == 0 or strides[-1] != 1:
            raise UnrecordableError("a view with wider elements")
        strides = (*(stride * parts for stride in strides[:-1]), 1)
        return self._as(Layout((*shape[:-1], shape[-1] * parts), strides, offset * parts), dtype)

    def reshape(self, *sizes: Any) -> Any:
        shape = self._layout.completed(_sizes(sizes))
        layout = self._layout.viewed(shape)
        return self.contiguous().view(shape) if layout is None else self._as(layout)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        start, stop = self._layout.axis(start_dim), self._layout.axis(end_dim) + 1
        return self if stop == start + 1 else self.reshape(*self._shape[:start], -1, *self._shape[stop:])

    def unflatten(self, dim: int, sizes: Any) -> Any:
        axis = self._layout.axis(dim)
        return self.view(*self._shape[:axis], *sizes, *self._shape[axis + 1 :])

    def contiguous(self) -> Any:  # type: ignore[override]
        return self if self.is_contiguous() else self.new_empty(self._shape).copy_(self)

    def to(self, dtype: torch.dtype) -> Any:  # type: ignore[override]
        if not isinstance(dtype, torch.dtype):
            raise UnrecordableError("a move between devices")
        return self if dtype == self._dtype else self.empty_like(dtype=dtype).copy_(self)

    def float(self) -> Any:
        return self.to(torch.float32)

    def empty_like(self, dtype: torch.dtype | None = None, memory_format: Any = None) -> Any:
        if memory_format is not None:
            return self._allocated(Layout.dense(self._shape, _ORDERS[memory_format]), dtype)
        if not self.is_contiguous():
            raise UnrecordableError("a copy that keeps an order of axes")
        return self.new_empty_strided(self._shape, self.stride(), dtype=dtype)

    def new_empty(self, *size: Any, dtype: torch.dtype | None = None) -> Any:  # type: ignore[override]
        return self._allocated(Layout.dense(_sizes(size)), dtype)

    def new_empty_strided(self, size: Any, stride: Any, *, dtype: Any = None) -> Any:  # type: ignore[override]
        return self._allocated(Layout(tuple(size), tuple(stride)), dtype)

    def new_zeros(self, *size: Any, dtype: torch.dtype | None = None) -> Any:  # type: ignore[override]
        return self.new_empty(*size, dtype=dtype).zero_()

    def new_ones(self, *size: Any, dtype: torch.dtype | None = None) -> Any:  # type: ignore[override]
        return self.new_empty(*size, dtype=dtype).fill_(1)


def needs_gradient(values: Sequence[Any]) -> bool:
    return any(isinstance(value, View) and value.requires_grad for value in values)


def _view_of(whole: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    if dtype == whole.dtype:
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)
    offset += int(whole.storage_offset()) * whole.itemsize // dtype.itemsize
    return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), offset, shape, strides)


def replayed(function: Callable[..., Any], args: tuple[Any, ...], like: Any) -> Any:
    """Make each replay call `function`, whose result is a tensor or a sequence of them, as `like` is."""
    script = args[0]._script
    name = script.call(function, args, {})
    if isinstance(like, torch.Tensor):
        return Placeholder.named(script, name)
    return type(like)(Placeholder.named(script, f"{name}[{index}]") for index in range(len(like)))
