"""Runs the programs of one launch, one after another."""

import inspect
import types
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from rudnn.runtime.internals import patched
from rudnn.runtime.interpreter.language import as_value, builder, language_patches, semantic
from rudnn.runtime.interpreter.memory import OwnedPointer
from rudnn.runtime.interpreter.rewrite import interpreted
from rudnn.runtime.watch import Region, WatchedLaunch, Work

KERNEL_KINDS = (JITFunction, InterpretedFunction)  # the second under TRITON_INTERPRET=1


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return interpreted(function.fn)(*args, **kwargs)


def _bind(function: Any, instance: Any, owner: Any = None) -> Any:
    return function if instance is None else types.MethodType(interpreted(function.fn), instance)


_PATCHES = [*language_patches(), *((kind, "__call__", _call) for kind in KERNEL_KINDS), (JITFunction, "__get__", _bind)]


def execute(function: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    bound = signature.bind(*args, **{name: value for name, value in keywords.items() if name in signature.parameters})
    bound.apply_defaults()
    launch = WatchedLaunch(grid(bound.arguments) if callable(grid) else grid)
    builder.regions, builder.work, builder.races = [], Work(), launch.races
    builder.set_grid_dim(*launch.grid)
    try:
        with patched(_PATCHES), np.errstate(all="ignore"):
            arguments = {
                name: _unwrapped(value)
                if "constexpr" in str(signature.parameters[name].annotation)
                else _device_value(name, value, launch.whole_buffers)
                for name, value in bound.arguments.items()
            }
            for program in launch.programs():
                builder.set_grid_idx(*program)
                interpreted(function)(**arguments)
    finally:
        builder.regions, builder.races = [], None
    launch.report(builder.work)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _device_value(name: str, value: Any, whole_buffers: bool) -> Any:
    """The argument with the type that a launch would give it."""
    if isinstance(value, torch.Tensor | TensorWrapper):
        region = Region(name, value if isinstance(value, torch.Tensor) else value.base, whole_buffers)
        builder.regions.append(region)
        kind = tl.str_to_ty(mangle_type(value), None)
        return tl.tensor(TensorHandle(np.array([region.start], np.uint64), OwnedPointer(kind.element_ty, region)), kind)
    if isinstance(value, TensorDescriptor):
        return semantic.make_tensor_descriptor(
            _device_value(name, value.base, whole_buffers),
            [as_value(size) for size in value.shape],
            [*(semantic.scalar_constant(stride, tl.int64) for stride in value.strides[:-1]), tl.constexpr(1)],
            [tl.constexpr(size) for size in value.block_shape],
            value.padding,
        )
    if isinstance(value, tuple):
        items = [_device_value(name, item, whole_buffers) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, float):
        return tl.tensor(builder.get_fp32(value), tl.float32)
    if isinstance(value, int):
        return semantic.scalar_constant(value, tl.int64) if 2**31 <= value < 2**32 else as_value(value)
    return _unwrapped(value)
