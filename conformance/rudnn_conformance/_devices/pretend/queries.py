"""What `torch.cuda`, `torch.accelerator` and Triton's driver say of the pretend GPU."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from rudnn import runtime
from rudnn_conformance._devices.pretend.tensors import DEVICE

_MODELS = {"sm_80": ("NVIDIA A100-SXM4-40GB", 40 << 30), "sm_90": ("NVIDIA H100 80GB HBM3", 80 << 30)}
_RESERVED_SHARED_BYTES = 1024  # of a multiprocessor's shared memory, for each program


def _properties(device: Any = None) -> SimpleNamespace:
    target = runtime.target_of(torch.device("cpu"))
    name, memory = _MODELS[target.name]
    return SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=target.capability // 10,
        minor=target.capability % 10,
        total_memory=memory,
        multi_processor_count=target.multiprocessors,
        L2_cache_size=target.l2_cache,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=target.shared_memory,
        shared_memory_per_multiprocessor=target.shared_memory + _RESERVED_SHARED_BYTES,
        regs_per_multiprocessor=65_536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _Context(nullcontext[Any]):
    """There is one device, and all work is done at once, so choosing a device or a stream changes nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)


class _Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        """It has always happened already."""

    record = wait = synchronize = _always(None)
    query = _always(True)
    elapsed_time = _always(1.0)  # callers divide by it


class _Stream(_Context):
    device, device_index, cuda_stream, stream_id, priority = DEVICE, 0, 0, 0, 0
    wait_event = wait_stream = synchronize = _always(None)
    query = _always(True)

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _timed(fn: Callable[[], Any], *_: Any, quantiles: Any = None, return_mode: str = "mean", **__: Any) -> Any:
    fn()
    count = len(quantiles) if quantiles else 1
    return [1.0] * count if count > 1 or return_mode == "all" else 1.0


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # which makes the pretend GPU's random tensors


_BOTH = {
    "is_available": _always(True),
    "device_count": _always(1),
    "current_stream": _always(_STREAM := _Stream()),
    **dict.fromkeys(("synchronize", "set_stream", "empty_cache", "reset_peak_memory_stats"), _always(None)),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), _always(0)),
}
CUDA: dict[str, Any] = {
    **_BOTH,
    **dict.fromkeys(("is_initialized", "is_bf16_supported", "is_tf32_supported"), _always(True)),
    **dict.fromkeys(("init", "set_device"), _always(None)),
    **dict.fromkeys(("device", "device_of", "_DeviceGuard", "stream", "StreamContext"), _Context),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
    "current_device": _always(0),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties().name,
    "get_device_capability": lambda device=None: (_properties().major, _properties().minor),
    "mem_get_info": lambda device=None: (_properties().total_memory,) * 2,
    "is_current_stream_capturing": _always(False),
    "default_stream": _always(_STREAM),
    "Stream": _Stream,
    "Event": _Event,
}
ACCELERATOR = {
    **_BOTH,
    "current_accelerator": _always(DEVICE),
    "current_device_index": _always(0),
    "set_device_index": _always(None),
    "device_index": _Context,
}
# Timings mean nothing here, and a file's benchmark would take days if it ran on import.
TESTING = dict.fromkeys(("do_bench", "do_bench_cudagraph"), _timed)
BENCHMARK = {"run": _always(None)}
DRIVER = {"get_active_torch_device": _always(DEVICE), "get_current_device": _always(0)}
