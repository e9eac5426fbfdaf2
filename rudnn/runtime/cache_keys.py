"""Keeps Triton's disk cache from serving a stale kernel, and from missing one that another process compiled."""

import hashlib
from pathlib import Path
from typing import Any

import triton

from rudnn.runtime.internals import patched, private_names


@triton.jit
def rudnn_sources() -> None:
    """Stands for all of rudnn in a kernel's key: Triton hashes jit functions, but not the plain Python they call."""


_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
rudnn_sources.hash = hashlib.sha256(b"".join(file.read_bytes() for file in _FILES)).hexdigest()


def settle_key(kernel: Any) -> None:
    """Triton 3.6 merges a callee's globals before it has found them, so a key depends on what was hashed earlier."""
    if kernel.hash is not None:
        return
    with private_names("its cache keys"):
        finder = triton.runtime.jit.DependenciesFinder
        stock_update = finder._update_hash

    def update(self: Any, callee: Any) -> None:
        _ = callee.cache_key
        stock_update(self, callee)

    with patched([(finder, "_update_hash", update)]):
        _ = kernel.cache_key
