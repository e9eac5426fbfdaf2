"""rudnn compile, rudnn bench and rudnn tune, which all take workloads."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._workers.processes import CORES

_WORKLOADS = "A part of a name, such as decode or 'dense*d128'. Default: all."
_TARGETS = "sm_80, sm_89, sm_90, sm_100, sm_120 or gfx942; may be repeated. Default: all."
_Workloads = Annotated[list[str] | None, typer.Argument(metavar="WORKLOAD", help=_WORKLOADS)]
_Targets = Annotated[list[str] | None, typer.Option(metavar="NAME", help=_TARGETS)]
_UnusedDevice = Annotated[options.Device, typer.Option(help="None is needed, but cuda insists that there is a GPU.")]
_CompileProfile = Annotated[options.Profile, typer.Option(help="ci and nightly also build drawn cases.")]
_TimingProfile = Annotated[options.Profile, typer.Option(help="ci and nightly time more rounds.")]
_TimingSeed = Annotated[int, typer.Option(min=0, metavar="N", help="Shuffles the turns of timing, not the data.")]
_Flex = Annotated[bool | None, typer.Option(help="Time FlexAttention, which is slow to compile. Default: on a GPU.")]
_Host = Annotated[bool, typer.Option("--host", help="Time only the host, in small calls. This needs no GPU.")]
_BenchmarkJson = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write pytest-benchmark's JSON.")]


def compile(
    workloads: _Workloads = None,
    target: _Targets = None,
    device: _UnusedDevice = options.Device.auto,
    profile: _CompileProfile = options.Profile.quick,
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
    run = options.start(device, profile, seed, history, junit, workers, own_kernels=False)

    from rudnn_conformance._performance.compile.command import run_compile

    run_compile(workloads or [], run, target or [])


def bench(
    workloads: _Workloads = None,
    flex: _Flex = None,
    host: _Host = False,
    device: options.DeviceOption = options.Device.auto,
    profile: _TimingProfile = options.Profile.quick,
    seed: _TimingSeed = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    benchmark_json: _BenchmarkJson = None,
    workers: options.WorkersOption = CORES,
    time_limit: options.TimeLimitOption = None,
) -> None:
    """Time the kernels beside their peers and record the run.

    Each result is checked against the model first. Workers only compile: one process does all the timing.
    A CPU times tiny sizes in the interpreter, which says nothing of GPU speed, and counts the work done.
    """
    if host:
        if flex is not None or benchmark_json:
            raise CannotRunError("--host takes neither --flex, --no-flex nor --benchmark-json")

        from rudnn_conformance._performance.bench.host.stand_in import serving_workers

        with serving_workers() if options.chosen_device(device) == "cpu" else nullcontext():
            run = options.start(device, profile, seed, history, junit, workers, time_limit)

            from rudnn_conformance._performance.bench.host.command import run_host_bench

            run_host_bench(workloads or [], run)
        return
    options.require_writable("--benchmark-json", benchmark_json)
    run = options.start(device, profile, seed, history, junit, workers, time_limit)

    from rudnn_conformance._performance.bench.command import run_bench

    run_bench(workloads or [], run, flex, benchmark_json)


def tune(
    workloads: _Workloads = None,
    device: options.DeviceOption = options.Device.auto,
    profile: _TimingProfile = options.Profile.quick,
    seed: _TimingSeed = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    workers: options.WorkersOption = CORES,
    time_limit: options.TimeLimitOption = 300,
) -> None:
    """Search for faster launch plans on this GPU, and save them where the planners look.

    The table is the file that RUDNN_PLANS names, else ~/.cache/rudnn/plans.json. Plans that spill, do not fit, or
    overwrite the registers of a wgmma in flight are discarded unrun. The others are checked against the model, then
    timed.
    """
    run = options.start(device, profile, seed, history, junit, workers, time_limit)

    from rudnn_conformance._performance.tune.command import run_tune

    run_tune(workloads or [], run)
