"""rudnn compile"""

from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance.history import Recorder, start_run


def compile(
    workloads: options.WorkloadsArgument = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="sm_80, sm_89, sm_90, sm_100, sm_120 or gfx942; may be repeated. Default: all."
        ),
    ] = None,
    device: Annotated[
        options.Device, typer.Option(help="None is needed, but cuda insists that there is a GPU.")
    ] = options.Device.auto,
    profile: Annotated[
        options.Profile, typer.Option(help="ci and nightly also build drawn cases.")
    ] = options.Profile.quick,
    seed: options.SeedOption = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    workers: options.WorkersOption = options.CORES,
) -> None:
    """Build the kernels of a set of calls without a GPU, and report their resources.

    Each must build, fit, and leave the registers of a wgmma alone while it is in flight. On sm_90 the half-precision
    benchmark shapes must also be free of spills, use HGMMA without waiting for each, and load whole vectors. On sm_89
    and sm_120, dense half-precision attention must be free of spills.
    """
    options.require_writable("--junit", junit)

    from rudnn_conformance._workers.processes import start_server

    start_server()

    from rudnn.runtime import TARGETS, compile_only
    from rudnn_conformance._errors import CannotRunError
    from rudnn_conformance._performance.reports import compile_report
    from rudnn_conformance._performance.series import name_of
    from rudnn_conformance._performance.sweep import compile_jobs, run_jobs

    options.chosen_device(device, own_kernels=False)
    targets = list(dict.fromkeys(target or TARGETS))
    try:
        for name in targets:
            with compile_only(name):  # refuses an unknown target, and an environment in which nothing is compiled
                pass
        jobs = compile_jobs(workloads or [], targets, profile.value, seed)
    except (ValueError, RuntimeError) as error:
        raise CannotRunError(str(error)) from error
    selection = [*(workloads or []), *(f"--target {name}" for name in targets if len(targets) < len(TARGETS))]
    recorder = Recorder(history, start_run("compile", selection=selection, profile=profile.value, seed=seed))

    typer.echo(f"Building {len(jobs)} calls for {', '.join(targets)}; Triton's cache makes later runs quick", err=True)
    waiting = set(jobs)
    with reported(recorder, compile_report, junit), terminal.progress(len(jobs), "calls") as advance:
        try:
            for job, results in run_jobs(jobs, workers):
                recorder.add(*results)
                waiting.remove(job)
                advance(len(jobs) - len(waiting), name_of(job.blank))
        finally:
            recorder.add(*(job.blank for job in waiting))
