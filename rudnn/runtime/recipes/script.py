"""The source of one recipe, written while the host code runs."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from rudnn.runtime.recipes.layouts import Layout
from rudnn.runtime.recipes.symbols import Arithmetic, Symbol, UnrecordableError, fixed, spelled

Function = TypeVar("Function", bound=Callable[..., Any])

_POOL_ALIGNMENT = 512  # that of torch's own allocations on a GPU


@dataclasses.dataclass(eq=False)
class Buffer:
    """A tensor that a replay is given or allocates. Every other tensor is a view of one."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    misalignment: int = 0  # its address modulo 16
    needs_gradient: bool = False
    is_given: bool = False
    origin: str = ""  # if it is given: the first given buffer that has its address
    used_as_tensor: bool = False
    used_as_address: bool = False


class Source:
    """An expression within a replay. One that gives an address can stand for its tensor."""

    def __init__(self, text: str) -> None:
        self.text = text

    def data_ptr(self) -> "Source":
        return self


class Script:
    def __init__(self) -> None:
        self.arithmetic = Arithmetic()
        self.buffers: list[Buffer] = []
        self.origins: dict[int, str] = {}  # by address
        self.prologue: dict[str, None] = {}  # an ordered set of lines
        self.steps: list[str] = []
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        """Only integers and our own names enter the source as text."""
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def spell(self, value: Any) -> str:
        """An expression for `value` at a replay."""
        if value is None or type(value) is bool:
            return str(value)
        if type(value) in (int, Symbol):
            return spelled(value)
        if type(value) is Source:
            return value.text
        if isinstance(value, torch.Tensor):
            if not hasattr(value, "spelled"):
                raise UnrecordableError("a tensor is neither an argument nor made from one")
            return value.spelled()
        if not varies(value):
            return self.constant(value)
        if isinstance(value, tuple | list):
            items = "".join(f"{self.spell(item)}, " for item in value)
            if hasattr(value, "_fields"):
                return f"{self.constant(tuple.__new__)}({self.constant(type(value))}, ({items}))"
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, slice):
            return f"slice({self.spell(value.start)}, {self.spell(value.stop)}, {self.spell(value.step)})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.constant(key)}: {self.spell(item)}" for key, item in value.items()) + "}"
        return f"{self.constant(rebuilt)}({self.constant(type(value))}, {self.spell(vars(value))})"

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> str:
        """Make each replay call `function`. Gives the name of its result."""
        arguments = [*map(self.spell, args), *([f"**{self.spell(keywords)}"] if keywords else [])]
        name = f"r{len(self.steps)}"
        self.steps.append(f"{name} = {self.constant(function)}({', '.join(arguments)})")
        return name

    def finish(self, result: str | None) -> Callable[[tuple[Any, ...]], Any]:
        """A function of a call's numbers. It gives None where the recipe does not apply.

        Otherwise it gives the replay, a function of the call's tensors; or False if there is no `result` to replay.
        """
        body = ["return False"]
        if result is not None:
            given = "".join(f"{buffer.name}, " for buffer in self.buffers if buffer.is_given)
            lines = [f"{given}= tensors", *self.prologue, *self._allocations(), *self.steps, f"return {result}"]
            body = ["def replay(tensors):", *(f"    {line}" for line in lines), "return replay"]
        source = "\n    ".join(["def bind(numbers):", *self.arithmetic.lines, *body])
        self.arithmetic.is_open = False
        exec(compile(source, "<rudnn recipe>", "exec"), self._constants)
        return self._constants["bind"]

    def _allocations(self) -> list[str]:
        """Buffers that only kernels touch, and only by address, share one allocation."""
        lines, pooled, pool_bytes = [], [], 0
        for buffer in self.buffers:
            if buffer.used_as_tensor and not buffer.is_given:
                lines.append(f"{buffer.name} = {self._allocation(buffer)}")
            if buffer.used_as_address and (buffer.used_as_tensor or buffer.is_given):
                lines.append(f"{buffer.name}_address = {buffer.name}.data_ptr()")
            elif buffer.used_as_address:
                device = buffer.device
                pooled.append(f"{buffer.name}_address = pool_address + {spelled(pool_bytes)}")
                span = Layout(buffer.shape, buffer.strides).span()
                pool_bytes += (span * buffer.dtype.itemsize + _POOL_ALIGNMENT - 1) & -_POOL_ALIGNMENT
        if pooled:
            dtype = self.buffers[0].dtype
            pool = Buffer("pool", dtype, device, (pool_bytes // dtype.itemsize,), (1,))
            lines += [f"pool = {self._allocation(pool)}", "pool_address = pool.data_ptr()", *pooled]
        return lines

    def _allocation(self, buffer: Buffer) -> str:
        """torch is quicker where it need not parse a type and a device."""
        like = next(each for each in self.buffers if each.is_given and each.device == buffer.device)
        dtype = "" if like.dtype == buffer.dtype else f", dtype={self.constant(buffer.dtype)}"
        return f"{like.name}.new_empty_strided({self.spell(buffer.shape)}, {self.spell(buffer.strides)}{dtype})"


def varies(value: Any) -> bool:
    """Whether it holds anything that a replay must work out."""
    if isinstance(value, tuple | list):
        return any(map(varies, value))
    if isinstance(value, slice):
        return varies((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return any(map(varies, value.values()))
    if dataclasses.is_dataclass(type(value)):
        return varies(vars(value))
    return isinstance(value, torch.Tensor) or type(value) in (Symbol, Source)


def rebuilt(kind: Any, fields: dict[str, Any]) -> Any:
    """A dataclass, without the checks that it passed when it was recorded."""
    made = object.__new__(kind)
    made.__dict__.update(fields)
    return made


class _Current(threading.local):
    script: Script | None = None


current = _Current()


@contextlib.contextmanager
def writing(script: Script) -> Iterator[None]:
    outer, current.script = current.script, script
    try:
        yield
    finally:
        current.script = outer


def at_every_call(function: Function) -> Function:
    """For host code that reads a tensor's values or has an effect. Each replay calls it, and drops its result."""

    @functools.wraps(function)
    def call(*args: Any) -> None:
        if current.script is None:
            function(*args)
        else:
            current.script.call(function, args, {})

    return cast(Function, call)


def interned(factory: Function) -> Function:
    """Make each compile-time constant once: Triton finds a kernel quickest when its constants are the same objects."""
    cached = functools.lru_cache(maxsize=4096, typed=True)(factory)

    def make(*args: Any, **keywords: Any) -> Any:
        if current.script is None:
            return cached(*args, **keywords)
        return cached(*fixed(args), **{name: fixed(value) for name, value in keywords.items()})

    return cast(Function, make)
