"""rudnn bench"""

from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._workers.processes import CORES, deadline_after


def bench(
    workloads: options.WorkloadsArgument = None,
    flex: Annotated[
        bool | None, typer.Option(help="Time FlexAttention, which is slow to compile. Default: on a GPU.")
    ] = None,
    device: options.DeviceOption = options.Device.auto,
    profile: options.EffortOption = options.Profile.quick,
    seed: options.OrderOption = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    benchmark_json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write pytest-benchmark's JSON.")
    ] = None,
    workers: options.WorkersOption = CORES,
    time_limit: options.TimeLimitOption = None,
) -> None:
    """Time the kernels beside their peers and record the run.

    Each result is checked against the model first. Workers only compile: one process does all the timing.
    A CPU times tiny sizes in the interpreter, which says nothing of GPU speed, and counts the work done.
    """
    deadline = deadline_after(time_limit)
    options.require_writable("--junit", junit)
    options.require_writable("--benchmark-json", benchmark_json)

    from rudnn_conformance._workers.processes import start_server

    start_server()

    from rudnn_conformance._performance.bench.command import run_bench

    run_bench(
        workloads or [],
        flex=flex,
        device=options.chosen_device(device),
        profile=profile.value,
        effort=options.EFFORT[profile],
        seed=seed,
        history=history,
        junit=junit,
        benchmark_json=benchmark_json,
        workers=workers,
        deadline=deadline,
    )
