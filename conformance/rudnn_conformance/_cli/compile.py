"""rudnn compile"""

from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._workers.processes import CORES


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
    workers: options.WorkersOption = CORES,
) -> None:
    """Build the kernels of a set of calls without a GPU, and report their resources.

    Each must build, fit, and leave the registers of a wgmma alone while it is in flight. On sm_90 the half-precision
    benchmark shapes must also be free of spills, use HGMMA without waiting for each, and load whole vectors. On sm_89
    and sm_120, dense half-precision attention must be free of spills.
    """
    options.require_writable("--junit", junit)

    from rudnn_conformance._workers.processes import start_server

    start_server()

    from rudnn_conformance._performance.compile.command import run_compile

    options.chosen_device(device, own_kernels=False)
    run_compile(
        workloads or [],
        targets=target or [],
        profile=profile.value,
        seed=seed,
        history=history,
        junit=junit,
        workers=workers,
    )
