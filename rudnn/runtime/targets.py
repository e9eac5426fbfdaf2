"""The GPUs that launch plans are made for."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rudnn.runtime.recipes.memory import setting

_OLDEST = 80  # Triton uses no tensor cores before Ampere, and the larger kernels then do not fit


class UnsupportedGpuError(RuntimeError):
    """The GPU is too old for rudnn's kernels."""


@dataclass(frozen=True)
class Target:
    name: str
    shared_memory: int  # bytes that one program may use
    multiprocessors: int
    l2_cache: int  # bytes

    def __post_init__(self) -> None:
        if self.is_nvidia and self.capability < _OLDEST:
            raise UnsupportedGpuError(
                f"rudnn's kernels need an NVIDIA GPU of sm_{_OLDEST} (Ampere) or later, and this one is {self.name}"
            )

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @functools.cached_property
    def capability(self) -> int:
        """90 for sm_90, and 0 for another maker's GPU."""
        return int(self.name.removeprefix("sm_")) if self.is_nvidia else 0

    @property
    def is_blackwell(self) -> bool:
        return 100 <= self.capability < 130

    @property
    def has_descriptors(self) -> bool:
        """Whether the hardware copies tiles by itself (TMA)."""
        return self.capability >= 90

    @property
    def has_async_products(self) -> bool:
        """Whether tensor cores read their operands from shared memory. On sm_120 they need registers, as on Ampere."""
        return 90 <= self.capability < 120


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 166_912, 108, 40 << 20),  # A100
        Target("sm_89", 101_376, 128, 72 << 20),  # RTX 4090
        Target("sm_90", 232_448, 132, 50 << 20),  # H100
        Target("sm_100", 232_448, 148, 126 << 20),  # B200
        Target("sm_120", 101_376, 170, 96 << 20),  # RTX 5090
        Target("gfx942", 65_536, 304, 4 << 20),  # MI300X
    )
}

_planned_for = [TARGETS["sm_90"]]


def as_target(target: Target | str) -> Target:
    if isinstance(target, Target):
        return target
    if target not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    return TARGETS[target]


@contextlib.contextmanager
def planning_for(target: Target | str) -> Iterator[None]:
    """Give calls on CPU tensors, in every thread, the plans of this target instead of an H100's."""
    with setting(_planned_for, as_target(target)):
        yield


def target_of(device: torch.device) -> Target:
    return _gpu_target(device) if device.type == "cuda" else _planned_for[-1]


@functools.cache
def _gpu_target(device: torch.device) -> Target:
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name, shared_memory = gpu.gcnArchName.partition(":")[0], gpu.shared_memory_per_block
    else:
        name, shared_memory = f"sm_{gpu.major}{gpu.minor}", gpu.shared_memory_per_block_optin
    return Target(name, shared_memory, gpu.multi_processor_count, gpu.L2_cache_size)
