"""Time the emulator against the interpreter, on one seeded sample of the quick profile's cases.

Each pass is a new process, so a warm pass finds its kernels on disk as a second `rudnn check` would.
"""

import multiprocessing
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import torch
import triton
import typer

from rudnn_conformance._cases.settings import EMULATED, RunSettings
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._performance.make_gpu.sampling import all_cases, cpu_seconds, sample_of
from rudnn_conformance._reporting.text import aligned

_MOST_TIMES_THE_INTERPRETER = 3.0


def seconds_by_suite(target: str, device: str, one_in: int, seed: int, cache: str) -> dict[str, float]:
    triton.knobs.cache.dir = cache
    torch.set_num_threads(1)
    seconds: dict[str, float] = defaultdict(float)
    for drawn in sample_of(all_cases(RunSettings(device=target)), one_in, seed):
        started = cpu_seconds()
        verdict = judge(drawn.batch.suite, drawn.case, RunSettings(device=device))
        if verdict.mismatch:
            raise RuntimeError(f"{drawn.batch.name} fails on {device}: {verdict.mismatch.message}")
        seconds[drawn.batch.suite.name] += cpu_seconds() - started
    return seconds


def main(
    device: Annotated[str, typer.Option(help=f"{' or '.join(EMULATED)}.")] = "sm_90",
    one_in: Annotated[int, typer.Option(min=1, max=100, help="Run one case in this many.")] = 8,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
) -> None:
    """Exit status 1: with a warm compile cache, the emulator takes more than 3 times as long as the interpreter."""
    if device not in EMULATED:
        raise typer.BadParameter(f"accepted are {', '.join(EMULATED)}", param_hint="--device")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        turns = ("cpu", device, device)  # interpreted, then emulated from a cold cache and from a warm one
        passes = [pool.submit(seconds_by_suite, device, where, one_in, seed, cache).result() for where in turns]
    totals = [sum(seconds.values()) for seconds in passes]
    rows = {suite: [seconds[suite] for seconds in passes] for suite in passes[0]} | {"all": totals}
    table = [[name, *(f"{seconds:.1f}" for seconds in times)] for name, times in rows.items()]
    typer.echo(f"CPU seconds on one case in {one_in}, for {device} with triton {triton.__version__}")
    typer.echo(aligned([["suite", "interpreter", "emulator, cold", "emulator, warm"], *table]))
    ratio = totals[2] / totals[0]
    typer.echo(f"Warm, the emulator takes {ratio:.2f} times as long; the limit is {_MOST_TIMES_THE_INTERPRETER:g}")
    raise typer.Exit(int(ratio > _MOST_TIMES_THE_INTERPRETER))


if __name__ == "__main__":
    typer.run(main)
