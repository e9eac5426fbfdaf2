"""What a driver needs of Triton's private names to run compiled kernels on CPU tensors."""

import contextlib
from collections.abc import Iterator

import triton

from rudnn.runtime.autotuning import autotuner_patches
from rudnn.runtime.driver import StandIn, driving
from rudnn.runtime.internals import Patch, patched, private_names
from rudnn.runtime.targets import Target, planning_for


class CpuDriver(StandIn):
    """A subclass adds Triton's `launcher_cls`. Without `assemble`, kernels are compiled only to PTX."""

    executes = True

    def __init__(self, target: Target, assemble: bool) -> None:
        super().__init__(target)
        self._assemble = assemble
        self._device = f"emulated {target.name}" + ("" if assemble else " without ptxas")

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Meanwhile a launch on CPU tensors is planned and compiled for the target, and then comes to this driver."""
        patches = autotuner_patches() + ([] if self._assemble else _without_ptxas())
        with driving(self), planning_for(self.target), patched(patches):
            yield

    @staticmethod
    def require_allocator(size: int, alignment: int) -> None:
        """Fail as a GPU launch does that needs scratch memory, if nobody has called `triton.set_allocator`."""
        with private_names("emulating a GPU"):
            allocator = triton.runtime._allocation._allocator.get()
            if isinstance(allocator, triton.runtime._allocation.NullAllocator):  # a real one would ask for GPU memory
                allocator(size, alignment, 0)


def _without_ptxas() -> list[Patch]:
    with private_names("emulating a GPU"):
        from triton.backends.nvidia.compiler import CUDABackend

        stock_hash, _ = CUDABackend.hash, CUDABackend.make_cubin
    # The key differs, so that a real launch never finds a cache entry that has no binary.
    return [
        (CUDABackend, "hash", lambda backend: f"{stock_hash(backend)} without ptxas"),
        (CUDABackend, "make_cubin", lambda *_: b""),
    ]
