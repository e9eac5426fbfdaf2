"""`triton.language` and Python's built-ins as a kernel sees them while it is interpreted."""

import builtins
import functools
import importlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter as stock

from rudnn.runtime.internals import Patch
from rudnn.runtime.interpreter.arithmetic import numbers, numpy_type
from rudnn.runtime.interpreter.masked_loads import filling
from rudnn.runtime.interpreter.memory import CheckedBuilder


class _Semantic(TritonSemantic):
    def load(self, pointers: Any, mask: Any, other: Any, *args: Any) -> Any:
        if mask is not None and other is None and pointers.type.scalar.element_ty.is_floating():
            other = None if mask.handle.data.all() else self.to_tensor(filling())
        return super().load(pointers, mask, other, *args)


builder = CheckedBuilder()
semantic = _Semantic(builder)

_LIBDEVICE_MODULES = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
_NAMED_AS_IN_TORCH = (
    "abs acos asin atan atan2 ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod isinf isnan lgamma "
    "log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Any] = {name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()} | {
    "fast_dividef": torch.div,
    "fast_expf": torch.exp,
    "fast_logf": torch.log,
    "fast_tanhf": torch.tanh,
    "rint": torch.round,
}


def as_value(value: Any) -> Any:
    """What an assignment stores: as in the compiler, a number becomes a tensor."""
    if isinstance(value, tl.constexpr):
        value = value.value
    return semantic.to_tensor(value) if isinstance(value, int | float) else value


def loop(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[tl.tensor]:
    """`range` whose variable is a machine integer, so that it wraps and divides as on a GPU."""
    given = (*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step)
    bounds = [as_value(bound) for bound in given]
    kind = functools.reduce(semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    for index in range(*bounds):
        yield tl.tensor(stock.TensorHandle(np.array([index], numpy_type(kind)), kind), kind)


def _elementwise_builtin(name: str, operation: str) -> Callable[..., Any]:
    def choose(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, operation), values)
        return getattr(builtins, name)(*values)

    return choose


BUILTINS = {"range": loop, "min": _elementwise_builtin("min", "minimum"), "max": _elementwise_builtin("max", "maximum")}


def _as_tensor(values: Any, kind: Any, *operands: tl.tensor) -> tl.tensor:
    shape = list(np.shape(values))
    handle = builder.create_computed(np.atleast_1d(values), kind, *(operand.handle for operand in operands))
    return tl.tensor(handle, tl.block_type(kind, shape) if shape else kind)


def _libdevice_function(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def call(*operands: Any) -> tl.tensor:
        tensors = [as_value(operand) for operand in operands]
        result = function(*(torch.tensor(numbers(tensor.handle), dtype=torch.float64) for tensor in tensors)).numpy()
        is_block = any(tensor.type.is_block() for tensor in tensors)
        kind = tl.int1 if result.dtype == bool else tensors[0].dtype
        return _as_tensor(result if is_block else result[0], kind, *tensors)

    return call


def _reduce(values: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    axis, keep_dims = (tl.core._unwrap_if_constexpr(option) for option in (axis, keep_dims))
    known: dict[str, Any] = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}
    if combine_fn.fn.__module__ == tl.standard.__name__ and combine_fn.fn.__name__ in known:
        result = known[combine_fn.fn.__name__].reduce(numbers(values.handle), axis, keepdims=bool(keep_dims))
        return _as_tensor(result, values.dtype, values)
    return stock.ReduceOps(axis, combine_fn, keep_dims).apply(values)


def _with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return builtin(*args, **kwargs, _semantic=semantic)

    return call


def language_patches() -> list[Patch]:
    """All that turns the language over to the interpreter. Finding it is slow, and applying it is quick."""
    patches: dict[tuple[Any, str], Any] = {}
    recorder = types.SimpleNamespace(set_attr=lambda owner, name, value: patches.update({(owner, name): value}))
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        for name, member in vars(owner).items():
            if tl.core.is_builtin(member) and not isinstance(member, type):
                patches[owner, name] = _with_semantic(member)
    stock._patch_lang_tensor(tl.tensor, recorder)
    for module in (tl, tl.core):
        stock._patch_lang_core(module, recorder)
        patches[module, "range"] = loop
        patches[module, "reduce"] = _reduce
    patches[tl.tensor, "__index__"] = lambda scalar: int(scalar.handle.data.item())
    patches[stock, "_get_np_dtype"] = numpy_type
    for module in map(importlib.import_module, _LIBDEVICE_MODULES):
        patches.update({(module, name): _libdevice_function(function) for name, function in _LIBDEVICE.items()})
    return [(owner, name, value) for (owner, name), value in patches.items()]
