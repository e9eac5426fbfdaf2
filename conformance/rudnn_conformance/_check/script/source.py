"""Tensors and arguments as Python source. Text gets there only through `repr`, so it is never run."""

import base64
import keyword
import math
import re
import textwrap
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOST_ELEMENTS = 2**19  # of one buffer or result
_MOST_SPELT = 256  # more values than this are packed
_WIDTH = 112
# Short names are the tensors' own. The script's other names have an underscore, or are among these.
_TAKEN = {"torch", "os", "sys", "importlib", "base64", "zlib", "inf", "nan", "function", "amid", "unpack", "differs"}
_TAKEN |= {"returned", "gradients", "print", "float", "int", "list", "tuple", "getattr", "bytearray", "len", "type"}
_TAKEN |= {"isinstance", "zip"}


class NoScriptError(Exception):
    """The message says why this failure cannot be put into a short script."""


class Source:
    """Collects the `statements` that make each tensor which it has spelt, as that tensor is now."""

    def __init__(self, name_of: Callable[[Tensor], str | None]) -> None:
        self.statements: list[str] = []
        self._name_of = name_of
        self._buffers: dict[int, tuple[str, torch.dtype]] = {}
        self.tensors: dict[str, Tensor] = {}

    def call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        spelt = [self.spell(argument) for argument in arguments]
        for key, value in options.items():
            spelt.append(f"{key}={self.spell(value)}" if is_name(key) else f"**{{{key!r}: {self.spell(value)}}}")
        return f"function({', '.join(spelt)})"

    def spell(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        if type(value) is torch.device:
            return "torch.device(THE_DEVICE)"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()) + "}"
        if type(value) is list:
            return f"[{', '.join(map(self.spell, value))}]"
        if type(value) in (tuple, torch.Size):
            return f"({', '.join(map(self.spell, value))}{',' if len(value) == 1 else ''})"
        raise NoScriptError(f"an argument is a {type(value).__name__}, which a script cannot spell")

    def expression_of(self, tensor: Any) -> str | None:
        return next((name for name, one in self.tensors.items() if one is tensor), None)

    def _tensor(self, tensor: Tensor) -> str:
        if known := self.expression_of(tensor):
            return known
        name = self._name_of(tensor) or ""
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*", name) or not is_name(name) or name in {*_TAKEN, *self.tensors}:
            name = f"tensor_{len(self.tensors)}"
        self.tensors[name] = tensor
        view = f"as_strided({tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()})"
        tracked = ".detach().requires_grad_()" if tensor.requires_grad else ""
        self.statements.append(f"{name} = {self._buffer(name, tensor)}.{view}{tracked}")
        return name

    def _buffer(self, name: str, tensor: Tensor) -> str:
        """The whole storage, so that views of one buffer stay so, and a stray read meets the same poison."""
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return f"torch.empty(0, dtype={tensor.dtype}, device=THE_DEVICE)"
        if storage.data_ptr() not in self._buffers:
            length = storage.nbytes() // tensor.element_size()
            require_small(name, length)
            whole = tensor.detach().as_strided((length,), (1,), 0).cpu()
            as_bytes = whole.view(torch.uint8).view(length, -1)
            others = (as_bytes != as_bytes[0]).any(1).nonzero()
            start, stop = (int(others[0]), int(others[-1]) + 1) if len(others) else (0, 0)
            made = f"amid({whole[0].item()!r}, {start}, {length - stop}, {values(whole[start:stop])})"
            self.statements.append(f"{name}_memory = {made}")
            self._buffers[storage.data_ptr()] = f"{name}_memory", tensor.dtype
        buffer, dtype = self._buffers[storage.data_ptr()]
        return buffer if dtype == tensor.dtype else f"{buffer}.view({tensor.dtype})"


def values(tensor: Tensor) -> str:
    """An expression for its elements, exactly, in one dimension."""
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    if flat.numel() <= _MOST_SPELT:
        numbers = textwrap.fill(", ".join(_shortest(flat)), _WIDTH, initial_indent="    ", subsequent_indent="    ")
        return f"torch.tensor([\n{numbers}\n], dtype={flat.dtype})"
    packed = base64.b64encode(zlib.compress(flat.view(torch.uint8).numpy().tobytes(), 9)).decode()
    return f"unpack({flat.dtype}, {packed!r})"


def _shortest(flat: Tensor) -> list[str]:
    """Nine digits tell any two float32 values apart."""
    if not flat.is_floating_point() or flat.dtype == torch.float64:
        return [repr(number) for number in flat.tolist()]
    return [repr(float(f"{one:.9g}") if math.isfinite(one) else one) for one in flat.double().tolist()]


def require_small(name: str, elements: int) -> None:
    if elements > MOST_ELEMENTS:
        raise NoScriptError(f"{name} takes {elements:,} elements, and a script holds {MOST_ELEMENTS:,} at most")


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
