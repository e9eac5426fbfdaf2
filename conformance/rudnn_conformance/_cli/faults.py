"""rudnn faults"""

import dataclasses
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._faults.cpu_kernels import pin_cpu_kernels
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance.history import Recorder, start_run


def faults(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="WORD", help="A part of a subject's name, kind or suite, such as TF32. Default: all."),
    ] = None,
    device: options.DeviceOption = options.Device.auto,
    profile: options.ProfileOption = options.Profile.quick,
    seed: options.SeedOption = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many seeds, from --seed up.")] = 1,
    correct_seeds: Annotated[
        int | None,
        typer.Option(min=0, max=1000, metavar="N", help="How many for the correct functions. Default: --seeds."),
    ] = None,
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
    options.require_writable("--junit", junit)

    from rudnn_conformance._workers.processes import start_server

    pin_cpu_kernels()
    start_server()

    from rudnn_conformance._cases.values import GENERATOR_VERSION
    from rudnn_conformance._devices.choosing import gpu_name
    from rudnn_conformance._faults import catalogue, study
    from rudnn_conformance._faults.report import study_report
    from rudnn_conformance._reporting.tables import aligned
    from rudnn_conformance._workers.pool import JobError, Pool

    chosen = options.chosen_device(device)
    counts = {True: seeds, False: seeds if correct_seeds is None else correct_seeds}
    with options.bad_arguments():
        specimens = catalogue.select(words or [])
        if not any(counts[specimen.faulty] for specimen in specimens):
            raise ValueError("only correct functions are selected, and --correct-seeds 0 leaves those out")
    if only_list:
        terminal.show(aligned([("suite", "kind", "subject"), *((one.suite, one.kind, one.name) for one in specimens)]))
        return

    # Seed by seed, so that a worker draws each suite's cases once, and a study that is cut short has seen every fault.
    jobs = [
        study.Job(specimen.name, seed + turn, profile.value, chosen)
        for turn in range(max(counts.values()))
        for specimen in specimens
        if turn < counts[specimen.faulty]
    ]
    selection = [*(words or []), f"--seeds {counts[True]}", f"--correct-seeds {counts[False]}"]
    selection += ["--keep-going"]  # a record without it stopped the tolerances at the suite's alarm
    header = start_run(
        "faults",
        gpu=gpu_name(chosen),
        selection=selection,
        profile=profile.value,
        seed=seed,
        generator=GENERATOR_VERSION,
    )
    recorder = Recorder(history, header)
    recorder.add(*(job.blank for job in jobs))
    with (
        reported(recorder, study_report, junit),
        terminal.progress(len(jobs), "runs") as advance,
        Pool(workers) as pool,
    ):
        for done, (job, result) in enumerate(pool.map(study.run, jobs), 1):
            recorder.add(dataclasses.replace(job.blank, reason=str(result)) if isinstance(result, JobError) else result)
            advance(done, job.name)
