"""rudnn tune"""

from contextlib import closing

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance.history import Recorder, start_run


def tune(
    workloads: options.WorkloadsArgument = None,
    device: options.DeviceOption = options.Device.auto,
    profile: options.EffortOption = options.Profile.quick,
    seed: options.OrderOption = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    workers: options.WorkersOption = options.CORES,
    time_limit: options.TimeLimitOption = 300,
) -> None:
    """Search for faster launch plans on this GPU, and save them where the planners look.

    The table is the file that RUDNN_PLANS names, else ~/.cache/rudnn/plans.json. Plans that spill, do not fit, or
    overwrite the registers of a wgmma in flight are discarded unrun. The others are checked against the model, then
    timed.
    """
    deadline = options.deadline_after(time_limit)
    options.require_writable("--junit", junit)
    if options.chosen_device(device) != "cuda":
        raise CannotRunError("tuning needs a GPU, since interpreter timings say nothing of its speed")

    import torch

    from rudnn.runtime import target_of
    from rudnn.runtime.tuned import extend_table, table_path
    from rudnn_conformance._devices.choosing import gpu_name
    from rudnn_conformance._performance.reports import tune_report
    from rudnn_conformance._performance.series import name_of
    from rudnn_conformance._performance.tuning import Tuner
    from rudnn_conformance._performance.workloads import benchmarks, by_name, matching
    from rudnn_conformance._workers.pool import Pool, Worker
    from rudnn_conformance.history import counted

    table = table_path()
    try:
        chosen = matching(workloads or [], by_name(workload for workload in benchmarks() if workload.clock != "host"))
        extend_table(table, {})
    except ValueError as error:
        raise CannotRunError(str(error)) from error
    except OSError as error:
        raise CannotRunError(f"{table} cannot be written: {error.strerror}. Name another in RUDNN_PLANS.") from error
    run = start_run("tune", gpu=gpu_name("cuda"), selection=workloads or [], profile=profile.value, seed=seed)
    recorder = Recorder(history, run)

    with (
        reported(recorder, tune_report, junit),
        Pool(workers, deadline) as pool,
        closing(Worker(deadline)) as timer,
    ):
        tuner = Tuner(target_of(torch.device("cuda", 0)), "cuda", pool, timer, options.EFFORT[profile], seed)
        for search in tuner.searches(list(chosen.values())):
            extend_table(table, tuner.table)
            recorder.add(series := search.as_series())
            typer.echo(f"{name_of(series)}: {search.gain:.2f}× after step {search.steps}", err=True)
        if not recorder.run.series:
            raise CannotRunError("the time limit came before any plan was timed")
        typer.echo(f"Saved {counted(len(tuner.table), 'faster plan')} in {table}")
