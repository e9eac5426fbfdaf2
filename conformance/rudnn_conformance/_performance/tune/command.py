"""`rudnn tune` from start to end: choose the workloads, search, save the gains, and report."""

from collections.abc import Sequence
from contextlib import closing

import torch
import typer

from rudnn.runtime import extend_table, table_path, target_of
from rudnn_conformance._devices.choosing import gpu_name
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.tune.search import Tuner
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching
from rudnn_conformance._performance.workloads.hopper import Hopper
from rudnn_conformance._performance.workloads.ring import Ring
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.run_options import RunOptions
from rudnn_conformance._reporting.text import aligned, failure_lines, name_of, paragraphs
from rudnn_conformance._workers.pool import Pool, Worker
from rudnn_conformance.history import Series, counted


def run_tune(patterns: Sequence[str], options: RunOptions) -> None:
    if options.device != "cuda":
        raise CannotRunError("tuning needs a GPU, since interpreter timings say nothing of its speed")
    # A Hopper workload forces its kernel. Its dense twin is tuned, and may end up with either.
    # A ring's steps take the plans of dense calls, so it must not choose them.
    tunable = (each for each in benchmarks() if each.clock != "host" and not isinstance(each, Hopper | Ring))
    chosen = matching(patterns, by_name(tunable))
    table = table_path()
    try:
        extend_table(table, {})
    except ValueError as error:
        raise CannotRunError(str(error)) from error
    except OSError as error:
        raise CannotRunError(f"{table} cannot be written: {error.strerror}. Name another in RUDNN_PLANS.") from error
    recorder = options.recorder("tune", patterns, gpu=gpu_name("cuda"))

    pool, timer = Pool(options.workers, options.deadline), Worker(options.deadline)
    with reported(recorder, tune_report, options.junit), pool, closing(timer):
        tuner = Tuner(target_of(torch.device("cuda", 0)), "cuda", pool, timer, options.effort, options.seed)
        for search in tuner.searches(list(chosen.values())):
            extend_table(table, tuner.table)
            recorder.add(series := search.as_series())
            typer.echo(f"{name_of(series)}: {search.gain:.2f}× after step {search.steps}", err=True)
        if not recorder.run.series:
            raise CannotRunError("the time limit came before any plan was timed")
        typer.echo(f"Saved {counted(len(tuner.table), 'faster plan')} in {table}")


def tune_report(results: Sequence[Series]) -> str:
    rows = [("workload, kernel", "plan", "speed-up", "candidates")]
    rows += [
        (name_of(series), series.notes["plan"], f"{series.figures['speed-up']:.2f}×", series.notes["candidates"])
        for series in results
    ]
    return paragraphs([aligned(rows)], failure_lines(results))
