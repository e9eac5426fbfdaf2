"""Made-up histories, for tests and benchmarks only. Their hardware's name says that they are generated."""

import hashlib
import math
import random
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from rudnn_conformance.history import (
    Accuracy,
    Command,
    Detection,
    Element,
    Failure,
    HeatMap,
    Peer,
    Recorder,
    Resources,
    Run,
    Series,
    Timing,
)

_SUITES = ("attention", "linear", "conv2d", "softmax")
_TYPES = ("float16", "bfloat16", "float32")


def commit_of(number: int) -> str:
    return hashlib.sha1(str(number).encode()).hexdigest()


def write_run(
    folder: Path, number: int, series: Iterable[Series], command: Command = "check", late: float = 0, **fields: Any
) -> Path:
    """Record a run of commit `number`, `late` commits after its time. `fields` replace those of the run."""
    started = (datetime(2025, 1, 1, tzinfo=UTC) + timedelta(hours=6 * (number + late))).isoformat()
    name = hashlib.sha1(repr((command, number + late, fields)).encode()).hexdigest()[:12]
    run = Run(name, name, command, started, "Generated GPU", started, commit=commit_of(number), branch="main")
    run = replace(run, **{"commit_subject": f"Generated commit {number}", "series": tuple(series), **fields})
    return Recorder(folder, run).finish(complete=False)


def timing(seconds: float) -> Timing:
    return Timing(seconds, seconds * 0.985, seconds * 1.02, 30)


def bench_series(number: int, runs: int, count: int) -> list[Series]:
    """Each has two peers. Every seventh workload gets faster a third of the way in, and slower near the end."""
    draw = random.Random(number)
    machine = draw.gauss(1, 0.01)
    series = []
    for index in range(count):
        workload, length = index // 3, 1024 * 4 ** (index % 3)
        flops = 1e8 * length
        seconds = machine * flops / (300e12 + 60e12 * (index % 3))
        change = (0.8 if number > runs / 3 else 1) * (1.15 if number > runs * 0.9 else 1) if workload % 7 == 0 else 1
        peers = {
            peer: Peer(timing(seconds * factor * draw.gauss(1, 0.01)), Accuracy(0.3, 0.0021), 2**21)
            for peer, factor in (("flash", 1.2), ("cudnn", 0.7))
        }
        figures = {"timing": timing(seconds * change * draw.gauss(1, 0.015)), "accuracy": Accuracy(0.25, 0.002)}
        name = {"case": f"workload {workload}", "length": length, "dtype": "bfloat16"}
        rest: dict[str, Any] = {**name, **figures, "flops": flops, "peak_bytes": 2**20, "peers": peers}
        series.append(Series(_SUITES[workload % 4], "gpu", "passed", **rest))
    return series


def tail_failure() -> Failure:
    """Rows past the last whole tile are wrong."""
    cells = tuple(
        tuple((12.0 if row >= 43 else 0.2) * (1.1 + math.sin(row * column)) for column in range(48))
        for row in range(50)
    )
    return Failure(
        "bound",
        "out is 25.2 times its bound away from the model.",
        "queries=150, keys=129, head_size=96, causal=True",
        "rudnn replay generated",
        "Padding keys are counted in the sum.",
        Element((0, 0, 131, 7), 0.4812, 0.5, 7.4e-4),
        HeatMap(cells, (150, 96), (3, 2), (64, 32), ("query", "channel"), "out[0, 0]"),
    )


def check_series(number: int, runs: int) -> list[Series]:
    """Attention loses accuracy halfway, and fails in float16 in the last two runs."""
    series = []
    for suite in _SUITES:
        for scale, dtype in zip((1, 8, 1e-3), _TYPES, strict=True):
            drawn = Series(
                suite, "gpu", "passed", dtype=dtype, cases=40, worst_share=random.Random(number).uniform(0.5, 0.9)
            )
            if (suite, dtype) == ("attention", "float16") and number >= runs - 2:
                drawn = replace(drawn, outcome="failed", worst_share=25.2, failures=(tail_failure(),))
            loss = 1.6 if suite == "attention" and number > runs / 2 else 1
            accuracy, peers = (
                Accuracy(0.2 * loss, 2e-4 * scale * loss),
                {"torch": Peer(None, Accuracy(0.4, 4e-4 * scale))},
            )
            series += [
                drawn,
                Series(suite, "gpu", "passed", case="normal", dtype=dtype, accuracy=accuracy, peers=peers),
            ]
    return series


def compile_series(number: int, runs: int) -> list[Series]:
    """Attention starts to spill in the last run."""
    series = []
    for suite in _SUITES:
        spills = suite == "attention" and number == runs - 1
        resources = Resources(255 if spills else 168 + 16 * (4 * number // runs), 48 * spills, 98304, 24, "HGMMA")
        for target in ("sm_80", "sm_90"):
            series.append(
                Series(
                    suite, "compiled", "passed", case="forward", dtype="bfloat16", target=target, resources=resources
                )
            )
    return series


def fault_series() -> list[Series]:
    """Twelve faults, of which the last is missed, and one correct subject."""
    series = [Series("attention", "interpreter", "passed", "correct", cases=90, detection=Detection(False))]
    for index in range(12):
        found = Detection(True, "generated", "" if index == 11 else "bound", index % 2 == 0, index % 3 > 0)
        outcome: Any = "passed" if found.caught_by else "failed"
        series.append(
            Series(_SUITES[index % 4], "interpreter", outcome, f"fault {index}", cases=index + 1, detection=found)
        )
    return series


def write_every_kind(folder: Path, runs: int) -> None:
    for number in range(runs):
        write_run(folder, number, check_series(number, runs))
        write_run(folder, number, bench_series(number, runs, 24), "bench")
        write_run(folder, number, compile_series(number, runs), "compile", hardware="Generated CPU")
    write_run(folder, 0, fault_series(), "faults", hardware="Generated CPU")
