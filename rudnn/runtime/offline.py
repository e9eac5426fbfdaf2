"""Compiling for a GPU that need not be there, specialised as a real launch would be."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton

from rudnn.runtime.arguments import without_host_reads
from rudnn.runtime.cache_keys import settle_key
from rudnn.runtime.driver import StandIn, driving
from rudnn.runtime.internals import TRITON_LOCK, private_names
from rudnn.runtime.plans import Plan
from rudnn.runtime.resources import Resources, disassemble, measure
from rudnn.runtime.targets import Target, as_target, planning_for


@dataclass(frozen=True)
class Build:
    kernel: str
    plan: Plan
    target: Target
    grid: tuple[int, ...]
    variant: str  # equal for launches that share a binary
    compiled: Any  # Triton's CompiledKernel; None in a dry run

    @functools.cached_property
    def assembly(self) -> str:
        """SASS with its labels, or AMDGCN."""
        return disassemble(self.compiled, self.target)

    @functools.cached_property
    def resources(self) -> Resources:
        return measure(self.compiled, self.assembly, self.target)


_sessions: list[tuple[Target, bool, list[Build]]] = []


@contextlib.contextmanager
def compile_only(target: Target | str, *, dry_run: bool = False) -> Iterator[list[Build]]:
    """Make every launch compile for `target` instead of running, or in a dry run only name its variant.

    Results hold garbage, and `torch.empty` inputs will do. Builds land in the disk cache that real launches read.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("nothing can be compiled while TRITON_INTERPRET is set: unset it")
    builds: list[Build] = []
    _sessions.append((as_target(target), dry_run, builds))
    try:
        with planning_for(target), without_host_reads():
            yield builds
    finally:
        _sessions.pop()


def is_compiling_only() -> bool:
    return bool(_sessions)


def build(kernel: Any, grid: tuple[int, ...], plan: Plan, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    target, dry_run, builds = _sessions[-1]
    with TRITON_LOCK, driving(StandIn(target)):
        settle_key(kernel)
        with private_names("compiling without a GPU"):
            bind = kernel.device_caches[target.name][-1]
        _, *specialisation = bind(*args, **keywords)
        compiled = None if dry_run else kernel.run(*args, grid=grid, warmup=True, **keywords)
    variant = hashlib.sha256(repr((kernel.__name__, target.name, specialisation)).encode()).hexdigest()
    builds.append(Build(kernel.__name__, plan, target, grid, variant, compiled))
