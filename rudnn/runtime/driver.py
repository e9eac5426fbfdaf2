"""A stand-in for the GPU driver, which answers Triton's questions about a GPU that is not there."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from rudnn.runtime.internals import patched, private_names
from rudnn.runtime.targets import Target


class StandIn:
    executes = False  # whether it can also run compiled kernels, on CPU tensors

    def __init__(self, target: Target) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        if self.target.is_nvidia:
            return GPUTarget("cuda", int(self.target.name.removeprefix("sm_")), 32)
        return GPUTarget("hip", self.target.name, 64)

    def get_current_device(self) -> str:
        return self.target.name  # Triton keeps one kernel cache per device

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return run_once


def run_once(call: Callable[[], Any], **_: Any) -> list[float]:
    """In place of Triton's benchmarker."""
    call()
    return [0.0] * 3


def driving(driver: StandIn) -> contextlib.AbstractContextManager[None]:
    with private_names("working without a GPU"):
        triton.runtime.driver._active  # noqa: B018  (the public `reset_active` raises without a GPU)
    return patched([(triton.runtime.driver, "_active", driver)])


def executes_on_cpu() -> bool:
    driver = getattr(triton.runtime.driver, "_active", None)
    return isinstance(driver, StandIn) and driver.executes
