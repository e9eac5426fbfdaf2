"""A Triton driver whose launcher is the emulator. Triton specialises, compiles and caches as it would for a GPU."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from rudnn import runtime
from rudnn_conformance._devices.emulator import launching
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError, sparing_the_kernel
from rudnn_conformance._devices.emulator.ptx import with_source_at


@dataclass
class Emulation:
    """What became of the launches. A subject may catch an exception, so the first one is kept here as well."""

    launches: int = 0
    trouble: KernelFaultError | NotEmulatedError | None = None


@contextlib.contextmanager
def emulating(target: str, *, seed: int = 0, assemble: bool = True) -> Iterator[Emulation]:
    """Compile each launch on CPU tensors for `target`, and run its PTX. `seed` picks the order of warp groups.

    The emulator does not need what ptxas makes, but only ptxas refuses invalid inline assembly. Without `assemble`
    it is left out, which halves the time to compile.
    """
    driver = _Driver(runtime.TARGETS[target], seed, assemble)
    with driver.activated():
        yield driver.emulation


class _Driver(runtime.CpuDriver):
    def __init__(self, target: runtime.Target, seed: int, assemble: bool) -> None:
        super().__init__(target, assemble)
        self.seed, self.emulation = seed, Emulation()

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return partial(_launch, source, metadata)


def _launch(source: Any, metadata: Any, *call: Any) -> None:
    driver = triton.runtime.driver.active
    if not isinstance(driver, _Driver):
        raise RuntimeError("this kernel was compiled for the emulator, and cannot be launched outside it")
    grid, values = call[:3], call[9:]  # between them are the stream, the function, metadata and hooks
    driver.emulation.launches += 1
    try:
        if metadata.num_ctas != 1:
            raise NotEmulatedError("clusters of programs (num_ctas above 1)")
        arguments = _arguments(source, metadata, values, math.prod(grid))
        ptx = _ptx_of(source, metadata)
        launching.run(ptx, driver.target.name, grid, arguments, shared_bytes=metadata.shared, seed=driver.seed)
    except (KernelFaultError, NotEmulatedError) as error:
        driver.emulation.trouble = driver.emulation.trouble or error
        raise


def _arguments(source: Any, metadata: Any, values: tuple[Any, ...], programs: int) -> list[tuple[str, Any]]:
    chosen = iter(getattr(metadata, "tensordesc_meta", None) or ())
    with sparing_the_kernel("arguments of this kind"):
        arguments = [
            parameter
            for (name, kind), value in zip(source.signature.items(), values, strict=True)
            for parameter in launching.flattened(name, kind, value, chosen)
        ]
    scratch: torch.Tensor | int = 0
    if size := programs * metadata.global_scratch_size:
        _Driver.require_allocator(size, metadata.global_scratch_align)
        padded = torch.full((size + 128,), 0xFF, dtype=torch.uint8, device="cpu")
        scratch = padded[-padded.data_ptr() % 128 :][:size]
    return [*arguments, ("scratch memory", scratch), ("profiler memory", 0)]


def _ptx_of(source: Any, metadata: Any) -> str:
    files = triton.runtime.cache.get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json") or {}
    path = next((path for name, path in files.items() if name.endswith(".ptx")), None)
    if path is None:
        raise NotEmulatedError("kernels whose PTX is not in Triton's cache: unset TRITON_STORE_BINARY_ONLY")
    return with_source_at(Path(path).read_text(encoding="utf-8"), Path(source.fn.fn.__code__.co_filename))
