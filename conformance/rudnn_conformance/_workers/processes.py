"""Child processes that start in milliseconds, forked from a server that has imported torch but never used it."""

import multiprocessing
import os
import signal
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess

CORES = min(len(os.sched_getaffinity(0)), 16)
CONTEXT = multiprocessing.get_context("forkserver")
# torch imports the second on the first backward pass, which would cost each new child a second.
CONTEXT.set_forkserver_preload(["rudnn_conformance._check.isolation", "torch.fx.experimental.symbolic_shapes"])


def start_server() -> None:
    """Call this before importing torch, and the two imports run side by side."""
    forkserver.ensure_running()


def cause_of_death(process: BaseProcess) -> str:
    """Of a child that has stopped answering: its signal, or else its exit status."""
    process.join(5)
    status = process.exitcode
    return str(signal.strsignal(-status)) if status and status < 0 else f"exit status {status}"
