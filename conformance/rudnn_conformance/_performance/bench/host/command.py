"""`rudnn bench --host` from start to end."""

import statistics
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial

import torch
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

from rudnn_conformance._devices.choosing import gpu_name
from rudnn_conformance._performance.bench import timing
from rudnn_conformance._performance.bench.host.calls import HostCall, host_calls
from rudnn_conformance._performance.bench.targets import FIRST_TARGET, GOAL
from rudnn_conformance._performance.workloads import matching
from rudnn_conformance._performance.workloads.base import SUBJECT
from rudnn_conformance._performance.workloads.series import judged, not_run
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.run_options import RunOptions
from rudnn_conformance._reporting.text import aligned, failure_lines, paragraphs
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Worker, announce
from rudnn_conformance.history import HOST_SECONDS, HOST_TIME, Failure, Series, duration

_PEER_SECONDS, _RATIO = "peer's host seconds", "host time / peer's"
_LIMITS = {FIRST_TARGET: 4, GOAL: 1.5}
_PATIENCE = 300  # seconds for one call, compiling included
_ON_GPU = "Host time only, on a GPU. The results are not checked."
_ON_STAND_IN = (
    "Host time only, over a stand-in for CUDA that runs no kernel. It says nothing of GPU speed or of results,\nand "
    "leaves out the time of the driver and of cuBLAS. torch's conv2d runs without cuDNN."
)


def run_host_bench(patterns: Sequence[str], options: RunOptions) -> None:
    """On a CPU, the workers' server must have loaded the stand-in."""
    gpu = gpu_name(options.device)
    calls = matching(patterns, {call.name: call for call in host_calls()}).values()
    label = _ON_GPU if gpu else _ON_STAND_IN
    # These series have no `timing`, which everywhere else means how long an operation takes.
    blanks = {
        call: not_run(
            HOST_TIME,
            "gpu" if gpu else "compiled",
            case=call.name,
            dtype="bfloat16",
            notes={"peer": call.peer, "measured": label},
        )
        for call in calls
    }
    recorder = options.recorder("bench", ["--host", *patterns], gpu=gpu)
    recorder.add(*blanks.values())
    typer.echo(f"Timing the host in {len(blanks)} calls", err=True)
    with (
        reported(recorder, partial(_report, label), options.junit),
        closing(Worker(options.deadline)) as worker,
        suppress(OutOfTimeError),
    ):
        for call, blank in blanks.items():
            try:
                figures = worker.call(_measure, call, bool(gpu), options.effort, options.seed)
            except OutOfTimeError:
                raise
            except JobError as error:
                recorder.add(judged(blank, [Failure("exception", str(error))]))
            else:
                recorder.add(judged(blank, [], cases=1, figures=figures))


def _measure(call: HostCall, on_gpu: bool, effort: int, seed: int) -> dict[str, float]:
    announce(call.name, _PATIENCE * effort)
    torch.backends.cudnn.enabled = on_gpu  # cuDNN does not start without a GPU
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        contenders = dict(zip((SUBJECT, call.peer), call.make(), strict=True))
        timing.host_seconds(contenders, 1, seed)  # compiles, and warms up
        samples = timing.host_seconds(contenders, effort, seed, cpu_time=not on_gpu)
    ours, theirs = (statistics.median(samples[name]) for name in contenders)
    return {HOST_SECONDS: ours, _PEER_SECONDS: theirs, _RATIO: ours / theirs}


def _report(label: str, results: Sequence[Series]) -> str:
    rows = [("call", SUBJECT, "peer", "", "rudnn / peer", *(f"{level}: {most}×" for level, most in _LIMITS.items()))]
    for series in results:
        if figures := series.figures:
            times = duration(figures[HOST_SECONDS]), series.notes["peer"], duration(figures[_PEER_SECONDS])
            verdicts = ("met" if figures[_RATIO] <= most else "missed" for most in _LIMITS.values())
            rows.append((series.case, *times, f"{figures[_RATIO]:.2f}×", *verdicts))
    return paragraphs([label, aligned(rows)], failure_lines(results))
