"""A stand-in for the GPU driver, which answers Triton's questions about a GPU that is not there."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from rudnn.runtime.internals import patched, private_names
from rudnn.runtime.recipes.memory import forget
from rudnn.runtime.targets import Target

_MOST_THREADS = 1024


class StandIn:
    executes = False  # whether it can also run compiled kernels, on CPU tensors

    def __init__(self, target: Target) -> None:
        self.target = target
        self.utils = self
        self._device = target.name  # Triton keeps one kernel cache per device

    def get_current_target(self) -> GPUTarget:
        if self.target.is_nvidia:
            return GPUTarget("cuda", int(self.target.name.removeprefix("sm_")), 32)
        return GPUTarget("hip", self.target.name, 64)

    def get_current_device(self) -> str:
        return self._device

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return divmod(self.target.capability, 10)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {
            "max_shared_mem": self.target.shared_memory,
            "multiprocessor_count": self.target.multiprocessors,
            "max_num_regs": 65_536,
            "warpSize": 32,
        }

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        """No module, since Triton would later ask whichever driver is active to unload it."""
        return None, None, 1, 0, _MOST_THREADS

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return run_once


def run_once(call: Callable[[], Any], **_: Any) -> list[float]:
    """In place of Triton's benchmarker."""
    call()
    return [0.0] * 3


@contextlib.contextmanager
def driving(driver: StandIn) -> Iterator[None]:
    with private_names("working without a GPU"):
        triton.runtime.driver._active  # noqa: B018  (the public `reset_active` raises without a GPU)
    try:
        with patched([(triton.runtime.driver, "_active", driver)]):
            forget()
            yield
    finally:
        forget()


def executes_on_cpu() -> bool:
    driver = getattr(triton.runtime.driver, "_active", None)
    return isinstance(driver, StandIn) and driver.executes
