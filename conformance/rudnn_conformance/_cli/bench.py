"""rudnn bench"""

from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance.history import Recorder, Series, start_run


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
    workers: options.WorkersOption = options.CORES,
    time_limit: options.TimeLimitOption = None,
) -> None:
    """Time the kernels beside their peers and record the run.

    Each result is checked against the model first. Workers only compile: one process does all the timing.
    A CPU times tiny sizes in the interpreter, which says nothing of GPU speed, and counts the work done.
    """
    deadline = options.deadline_after(time_limit)
    options.require_writable("--junit", junit)
    options.require_writable("--benchmark-json", benchmark_json)

    from rudnn_conformance._workers.processes import start_server

    start_server()

    from rudnn_conformance._devices.choosing import gpu_name
    from rudnn_conformance._performance.bench import BenchRun
    from rudnn_conformance._performance.counting import counted_workloads
    from rudnn_conformance._performance.reports import bench_report
    from rudnn_conformance._performance.series import name_of
    from rudnn_conformance._performance.workloads import benchmarks, by_name, matching, tiny_benchmarks

    where = options.chosen_device(device)
    gpu = gpu_name(where)
    timed, counted = (benchmarks(), []) if gpu else (tiny_benchmarks(), counted_workloads())
    with options.bad_arguments():
        chosen = matching(workloads or [], by_name(timed + counted)).values()
    selection = [*(workloads or []), *([] if flex in (None, bool(gpu)) else ["--flex" if flex else "--no-flex"])]
    recorder = Recorder(history, start_run("bench", gpu=gpu, selection=selection, profile=profile.value, seed=seed))

    def record(series: Series) -> None:
        recorder.add(series)
        advance(sum(each.outcome != "not_run" for each in recorder.run.series), name_of(series))

    run = BenchRun(
        [workload for workload in timed if workload in chosen],
        [workload for workload in counted if workload in chosen],
        where,
        record,
        flex=bool(gpu) if flex is None else flex,
        effort=options.EFFORT[profile],
        seed=seed,
        deadline=deadline,
    )
    recorder.add(*run.planned())
    typer.echo(f"Running {len(chosen)} workloads {f'on {gpu}' if gpu else 'in the interpreter'}", err=True)
    with reported(recorder, bench_report), terminal.progress(len(chosen), "workloads") as advance:
        if gpu and workers > 1:
            run.warm_caches(workers)
        run.run(junit, benchmark_json)
