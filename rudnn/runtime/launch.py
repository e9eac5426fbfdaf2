"""The one way that rudnn starts a kernel."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import triton

from rudnn.runtime import interpreter, offline
from rudnn.runtime.arguments import require_flat, require_one_device, tensors_in
from rudnn.runtime.cache_keys import settle_key
from rudnn.runtime.driver import executes_on_cpu
from rudnn.runtime.internals import TRITON_LOCK
from rudnn.runtime.plans import Plan
from rudnn.runtime.recipes.launches import bound, specimens, write_launch
from rudnn.runtime.recipes.script import at_every_call, current
from rudnn.runtime.targets import target_of


def launch(kernel: Any, grid: tuple[int, ...], plan: Plan, *args: Any, **keywords: Any) -> None:
    """Run `kernel` where its tensors are: compiled on their GPU and current stream, or interpreted on the CPU."""
    if 0 in grid:
        return
    arguments = (*args, *keywords.values())
    device = next(tensors_in(arguments)).device
    # Without fusion a GPU rounds where the interpreter does. Kernels call `tl.fma` where they want it.
    options = {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": False}
    script = current.script
    if device.type not in ("cuda", "cpu") and not offline.is_compiling_only():
        raise ValueError(f"rudnn runs on CUDA and CPU tensors, got tensors on {device}")
    require_flat(arguments)
    require_one_device(arguments)
    if offline.is_compiling_only():
        offline.build(kernel, grid, plan, args, keywords | options)
    elif not is_compiled(device):
        _interpret(kernel, grid, args, keywords)
    else:
        with _compiling_for(device):
            settle_key(kernel)
            if script is None:
                kernel[grid](*args, **keywords, **options)
            else:
                values = bound(kernel, args, keywords)
                compiled = kernel.run(*specimens(kernel, values), grid=None, warmup=True, **options)
                write_launch(script, compiled, grid, values, device)


def is_compiled(device: torch.device) -> bool:
    """Whether a launch on this device is compiled, and not interpreted."""
    return device.type == "cuda" or offline.is_compiling_only() or executes_on_cpu()


@contextlib.contextmanager
def _compiling_for(device: torch.device) -> Iterator[None]:
    target_of(device)  # refuses a GPU that is too old, also for a kernel without a planner
    if triton.knobs.runtime.interpret:
        raise RuntimeError("rudnn cannot run CUDA tensors while TRITON_INTERPRET is set: unset it, or use CPU tensors")
    with TRITON_LOCK, torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if device.type == "cuda":
            torch.cuda.set_device(device)  # gives a new thread the CUDA context that making a descriptor needs
        yield


@at_every_call
def _interpret(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if not interpreter.is_checking():
        _warn_of_slowness()
    interpreter.run(kernel, grid, args, keywords)


@functools.cache
def _warn_of_slowness() -> None:
    warnings.warn("rudnn is interpreting its kernels because the tensors are on the CPU; this is slow", stacklevel=3)
