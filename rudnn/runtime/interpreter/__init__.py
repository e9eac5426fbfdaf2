"""Triton's interpreter, mended to round, wrap and fail as a GPU does, and switched on per launch.

The mends load on first use, so that GPU launches never depend on them.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from rudnn.runtime.arguments import on_cpu
from rudnn.runtime.autotuning import autotuner_patches
from rudnn.runtime.driver import StandIn, driving
from rudnn.runtime.internals import TRITON_LOCK, Patch, patched, private_names
from rudnn.runtime.interpreter.launched import Launched
from rudnn.runtime.targets import target_of
from rudnn.runtime.watch import Work, watching

if TYPE_CHECKING:
    from rudnn.runtime.interpreter.nans import NanTrace

_checking = False


def is_checking() -> bool:
    return _checking


def run(kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Interpret one launch. Bounds are checked even when nobody asked: a stray store would corrupt this process."""
    with TRITON_LOCK:
        _executor().execute(kernel.fn, grid, args, keywords)


@contextlib.contextmanager
def checked_interpreter(*, whole_buffers: bool = False, end_programs: int | None = None) -> Iterator[Work]:
    """Interpret any jit kernel that is launched on CPU tensors meanwhile, while `watching` with these options.

    An access outside a tensor's own elements raises `OutOfBoundsError`.
    """
    with contextlib.ExitStack() as stack:
        if not _checking:
            stack.enter_context(patched([*_launch_patches(), (sys.modules[__name__], "_checking", True)]))
            if not torch.cuda.is_available():
                stack.enter_context(driving(_Driver(target_of(torch.device("cpu")))))
        yield stack.enter_context(watching(whole_buffers=whole_buffers, end_programs=end_programs))


@contextlib.contextmanager
def tracing_nans() -> Iterator["NanTrace"]:
    """Meanwhile each NaN that an interpreted kernel makes or loads remembers where. No other value changes."""
    _executor()
    from rudnn.runtime.interpreter.nans import NanTrace

    trace = NanTrace()
    with patched(trace.patches()):
        yield trace


class _Driver(StandIn):
    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        """A kernel that `warmup` has compiled is interpreted too. Its arguments follow the grid and six others."""
        return lambda *call: run(source.fn, call[:3], call[9:], {})


def _executor() -> ModuleType:
    with private_names("running kernels on the CPU"):
        # Left alone, Triton imports this amid the first interpreted launch. It would keep the patched language, and
        # later compile kernels without their static assertions.
        import triton.compiler.code_generator  # noqa: F401

        from rudnn.runtime.interpreter import executor
    return executor


def _launch_patches() -> list[Patch]:
    def diverted(stock_run: Callable[..., Any]) -> Callable[..., Any]:
        def run_kernel(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            if warmup or not on_cpu([*args, *keywords.values()]):
                return stock_run(kernel, *args, grid=grid, warmup=warmup, **keywords)
            run(kernel, grid, args, keywords)
            build = partial(stock_run, kernel, grid=(1,), warmup=True)
            return Launched(kernel.fn, args, keywords, partial(run, kernel), build)

        return run_kernel

    return [*((kind, "run", diverted(kind.run)) for kind in _executor().KERNEL_KINDS), *autotuner_patches()]
