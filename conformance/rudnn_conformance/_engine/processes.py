"""Child processes that start in milliseconds, forked from a server that has imported torch but never used it."""

import multiprocessing
from multiprocessing import forkserver

CONTEXT = multiprocessing.get_context("forkserver")
# torch imports the second on the first backward pass, which would cost each new child a second.
CONTEXT.set_forkserver_preload(["rudnn_conformance._engine.isolation", "torch.fx.experimental.symbolic_shapes"])


def start_server() -> None:
    """Call this before importing torch, and the two imports run side by side."""
    forkserver.ensure_running()
