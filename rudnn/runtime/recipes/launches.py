"""A launch within a recipe: the kernel is found once, and each replay goes straight to its launcher."""

import copy
import dataclasses
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

from rudnn.runtime.internals import TRITON_LOCK, Patch, patched, private_names
from rudnn.runtime.recipes.script import Script, Source, rebuilt, varies
from rudnn.runtime.recipes.symbols import Symbol, UnrecordableError, fixed, simplest, value_of
from rudnn.runtime.recipes.tensors import ALIGNMENT, View


def triton_settings() -> tuple[Any, ...]:
    """What Triton's own launch would look at each time. The last says whether a profiler has hooked it."""
    knobs = triton.knobs.runtime
    before, after = knobs.launch_enter_hook, knobs.launch_exit_hook
    is_hooked = bool(getattr(before, "calls", before) or getattr(after, "calls", after))
    return knobs.debug, triton.knobs.compilation.instrumentation_mode, is_hooked


def bound(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """The arguments in the kernel's order, with plain constants."""
    given = kernel.signature.bind(*args, **keywords)
    given.apply_defaults()
    pairs = zip(kernel.params, given.arguments.values(), strict=True)
    return [fixed(value) if parameter.is_constexpr else value for parameter, value in pairs]


def specimens(kernel: Any, values: list[Any]) -> list[Any]:
    """Arguments for which Triton picks the right kernel. All that it picks by becomes a condition of the recipe."""
    return [
        _specimen(value, not parameter.do_not_specialize)
        for parameter, value in zip(kernel.params, values, strict=True)
    ]


@dataclasses.dataclass
class _Pointer:
    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def _specimen(value: Any, specialised: bool = True) -> Any:
    if type(value := simplest(value)) is Symbol:
        name, number, require = value.name, value.value, value.arithmetic.require
        require(f"{-(2**31)} <= {name} < {2**31}", -(2**31) <= number < 2**31) or require(f"{name} < {2**63}")
        if specialised:
            require(f"{name} == 1", number == 1)
            require(f"{name} & 15", number % 16 != 0)
        return number
    if isinstance(value, View):
        return _Pointer(value.dtype, ALIGNMENT if value.data_ptr() % ALIGNMENT == 0 else value.itemsize)
    if isinstance(value, tuple):
        items = [_specimen(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if _is_descriptor(value):  # its sizes and strides are no part of its type
        sizes = {name: [value_of(number) for number in getattr(value, name)] for name in ("shape", "strides")}
        block = list(fixed(tuple(value.block_shape)))
        return rebuilt(type(value), vars(value) | sizes | {"base": _specimen(value.base), "block_shape": block})
    if varies(value.value if isinstance(value, tl.constexpr) else value):
        raise UnrecordableError(f"a kernel's argument of type {type(value).__name__} varies")
    return value


def _is_descriptor(value: Any) -> bool:
    """Triton's or Gluon's."""
    return hasattr(value, "block_shape") and hasattr(value, "base")


def write_launch(script: Script, compiled: Any, grid: tuple[Any, ...], values: list[Any], device: torch.device) -> None:
    # AMD's kernels also depend on the size of each tensor's storage.
    if compiled is None or triton_settings()[-1] or torch.version.hip:
        raise UnrecordableError("this launch must go through Triton")
    with private_names("launching a compiled kernel"):
        compiled._init_handles()  # raises if the kernel does not fit
        launcher, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    script.constant(compiled)  # Triton unloads a kernel that nothing refers to
    grid, hooks = (*grid, 1, 1)[:3], (None, None, None)
    if device.type != "cuda":
        script.call(_in_turn(launcher), (*grid, 0, function, metadata, *hooks, *values), {})
        return
    _write_prologue(script, device.index, any(map(_is_descriptor, values)))
    arguments = (*grid, Source("stream"), function, metadata, *hooks)
    with private_names("launching a compiled kernel"):
        if launcher.global_scratch_size or launcher.profile_scratch_size or any(triton_settings()):
            script.call(launcher, (*arguments, *values), {})
        else:
            with patched(_descriptor_patches(script)):
                _with_native_call(launcher, script)(*arguments, *map(_by_address, values))


def _by_address(value: Any) -> Any:
    if isinstance(value, View):
        return value.address()
    if _is_descriptor(value):
        return rebuilt(type(value), vars(value) | {"base": value.base.address()})
    return tuple(map(_by_address, value)) if isinstance(value, tuple) else value


def _with_native_call(launcher: Any, script: Script) -> Any:
    """A copy of Triton's launcher that writes down its call into C instead of making it.

    Its Python only rearranges the arguments, differently in each version, and takes longer than the launch itself.
    """

    def deferred(native: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: script.call(native, arguments, {})

    twin, launch = copy.copy(launcher), launcher.launch
    if isinstance(launch, FunctionType):  # it expands descriptors, and then calls `launcher`
        cells = dict(zip(launch.__code__.co_freevars, launch.__closure__ or (), strict=True))
        cells["launcher"] = CellType(deferred(cells["launcher"].cell_contents))
        twin.launch = FunctionType(launch.__code__, launch.__globals__, closure=tuple(cells.values()))
    else:
        twin.launch = deferred(launch)
    return twin


def _descriptor_patches(script: Script) -> list[Patch]:
    """Likewise for the calls that encode a descriptor. Those of other threads go ahead."""

    def deferred(native: Callable[..., Any]) -> Callable[..., Any]:
        def encode(*arguments: Any) -> Any:
            return Source(script.call(native, arguments, {})) if type(arguments[0]) is Source else native(*arguments)

        return encode

    utils = triton.runtime.driver.active.utils
    return [(utils, name, deferred(native)) for name, native in vars(utils).items() if name.startswith("fill_tma")]


def _write_prologue(script: Script, index: int, has_descriptors: bool) -> None:
    cuda = torch._C
    elsewhere = f"{script.constant(cuda._cuda_getDevice)}() != {index}"
    script.prologue[f"if {elsewhere}: return {script.constant(_on_device)}({index}, replay, tensors)"] = None
    script.prologue[f"stream = {script.constant(cuda._cuda_getCurrentRawStream)}({index})"] = None
    if has_descriptors:  # gives a new thread the CUDA context that making a descriptor needs
        script.prologue[f"{script.constant(cuda._cuda_setDevice)}({index})"] = None


def _on_device(index: int, replay: Callable[..., Any], tensors: list[torch.Tensor]) -> Any:
    with torch.cuda.device(index):
        return replay(tensors)


def _in_turn(launcher: Callable[..., None]) -> Callable[..., None]:
    def launch(*arguments: Any) -> None:
        with TRITON_LOCK:
            launcher(*arguments)

    return launch
