"""Real processes under gloo on loopback. They start once for each world size, and run the functions sent to them."""

import datetime
import importlib.util
import multiprocessing.connection
import os
import signal
import traceback
import warnings
from functools import cache

import pytest
import torch
import torch.distributed as dist

from rudnn_conformance._workers.processes import CONTEXT

PATIENCE = 600  # seconds; only a hang takes that long

# pytest's own modules have no name by which a child could import them.
SERVER = "import runpy; runpy.run_path(path)['serve'](*arguments)"


@cache
def module_at(path):
    spec = importlib.util.spec_from_file_location("on_a_rank", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def serve(store, pipes):
    """Import once, and then fork into the ranks."""
    os.setsid()  # so that they can be ended together
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "rudnn is interpreting")
    for module in ("torch._dynamo", "torch.distributed.tensor.debug"):
        importlib.import_module(module)
    rank = next((rank for rank in range(1, len(pipes)) if os.fork() == 0), 0)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=len(pipes), timeout=timeout)
    while True:
        path, name, options = pipes[rank].recv()
        try:
            getattr(module_at(path), name)(**options)
            pipes[rank].send(None)
        except BaseException:
            pipes[rank].send(traceback.format_exc())


class World:
    def __init__(self, size, store):
        self.pipes, theirs = zip(*(CONTEXT.Pipe() for _ in range(size)), strict=True)
        names = {"path": __file__, "arguments": (store, theirs)}
        self.process = CONTEXT.Process(target=exec, args=(SERVER, names), daemon=True)
        self.process.start()

    def failure_of(self, function, options):
        for pipe in self.pipes:
            pipe.send((function.__code__.co_filename, function.__name__, options))
        waiting = list(self.pipes)
        while waiting:
            if not (ready := multiprocessing.connection.wait(waiting, PATIENCE)):
                return "the ranks hang"
            waiting.remove(ready[0])
            if failure := ready[0].recv():
                return f"on rank {self.pipes.index(ready[0])}:\n{failure}"
        return None

    def end(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Run a module's function, with these options, on every rank of a world of that size."""
    worlds = {}

    def run(size, function, **options):
        if size not in worlds:
            worlds[size] = World(size, tmp_path_factory.mktemp("world") / "store")
        if failure := worlds[size].failure_of(function, options):
            worlds.pop(size).end()  # the others may be waiting for the rank that failed
            pytest.fail(failure, pytrace=False)

    yield run
    for world in worlds.values():
        world.end()
