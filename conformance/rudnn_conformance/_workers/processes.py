"""Child processes that start in milliseconds, forked from a server that has imported torch but never used it."""

import math
import multiprocessing
import os
import time
from collections.abc import Mapping
from multiprocessing import forkserver

CORES = min(len(os.sched_getaffinity(0)), 16)
CONTEXT = multiprocessing.get_context("forkserver")
# torch imports the second on the first backward pass, which would cost each new child a second.
CONTEXT.set_forkserver_preload(
    ["rudnn_conformance._check.isolation", "torch.fx.experimental.symbolic_shapes", "rudnn_conformance._workers.frozen"]
)


def start_server(environment: Mapping[str, str] | None = None) -> None:
    """Call this before importing torch, and the two imports run side by side. Workers inherit `environment`."""
    own = os.environ.copy()
    os.environ.update(environment or {})
    try:
        forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(own)


def deadline_after(seconds: float | None) -> float:
    """Every deadline is a reading of `time.monotonic`."""
    return math.inf if seconds is None else time.monotonic() + seconds
