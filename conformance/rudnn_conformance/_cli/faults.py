"""rudnn faults"""

from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._faults.cpu_kernels import pin_cpu_kernels

_WORDS = "A part of a subject's name, kind or suite, such as TF32. Default: all."
_CORRECT_SEEDS = "How many for the correct functions. Default: --seeds."


def faults(
    words: Annotated[list[str] | None, typer.Argument(metavar="WORD", help=_WORDS)] = None,
    device: options.DeviceOption = options.Device.auto,
    profile: options.ProfileOption = options.Profile.quick,
    seed: options.SeedOption = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many seeds, from --seed up.")] = 1,
    correct_seeds: Annotated[int | None, typer.Option(min=0, max=1000, metavar="N", help=_CORRECT_SEEDS)] = None,
    keep_going: Annotated[bool, typer.Option("--keep-going", hidden=True)] = True,  # always on
    only_list: Annotated[bool, typer.Option("--list", help="Show the subjects, and run nothing.")] = False,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    workers: options.WorkersOption = options.FEW_WORKERS,
) -> None:
    """Measure the suites themselves, against seeded faults and correct functions.

    Every fault must be caught, and no correct function may raise an alarm. Beside each verdict stands what allclose
    at 1e-2 and "within twice eager's error" make of the same cases. Each goes on until its own first alarm.
    """
    pin_cpu_kernels()  # before torch is imported, here or in a worker
    run = options.start(device, profile, seed, history, junit, workers)

    from rudnn_conformance._faults.study import run_study

    run_study(words or [], run, seeds, seeds if correct_seeds is None else correct_seeds, only_list=only_list)
