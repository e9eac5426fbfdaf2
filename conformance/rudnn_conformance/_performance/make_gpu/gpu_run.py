"""`make gpu`: check and benchmark a bare checkout within a time limit, and leave the records in one folder.

Each step is a command of its own that records as it goes, so a step that crashes or overruns loses nothing and
costs the others nothing. The most valuable steps come first, and time that one leaves goes to the rest.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated

import typer

from rudnn_conformance._reporting.run_options import Device
from rudnn_conformance._reporting.status import Status
from rudnn_conformance._workers.processes import CORES

SECONDS = 580.0  # so that the run fits a limit of ten minutes
_WIND_DOWN = 12.0  # seconds of a step's share in which it must start up, report and end
_LEAST_USEFUL = 20.0
_SUMMARY_LINES = 16
_ALL_CORES = ("-n", str(CORES))
_BESIDE_FLEX = ("dense-*-d*[48]/", "mask-*-d*[48]/")  # the forward passes, whose targets name it


@dataclass(frozen=True)
class Step:
    title: str
    arguments: tuple[str, ...]
    weight: float  # its claim on the time that is left
    module: str = "rudnn_conformance"


def steps_for(tune: bool) -> list[Step]:
    """The weights are roughly seconds of a run of the default length."""
    bench = Step("bench", ("bench", "--no-flex", *_ALL_CORES), 190)
    if tune:  # leaves no time for the check, but each of these steps checks the results that it times
        again = Step("bench with the tuned plans", bench.arguments, 140)
        return [bench, Step("tune", ("tune", *_ALL_CORES), 250), again]
    # The check should leave nearly a third of its share (see check_time.py), which the steps after it count on.
    # FlexAttention's compile times are beyond our control, so it comes last, in a run that times its rivals again.
    return [
        bench,
        Step("check", ("check", *_ALL_CORES), 330),
        Step("agreement with the emulator", (), 35, "rudnn_conformance._performance.make_gpu.agreement"),
        Step("bench beside FlexAttention", ("bench", *_ALL_CORES, *_BESIDE_FLEX), 25),
    ]


def least_share(title: str) -> float:
    """A step's seconds in the default run, if the steps before it use all of theirs."""
    weights = {step.title: step.weight for step in steps_for(tune=False)}
    return SECONDS * weights[title] / sum(weights.values())


def run_steps(steps: list[Step], shared: list[str], seconds: float, log: IO[str]) -> dict[str, tuple[Status, str]]:
    """Each step's exit status and output, by title."""
    deadline = time.monotonic() + seconds
    results = {}
    for position, step in enumerate(steps):
        share = (deadline - time.monotonic()) * step.weight / sum(later.weight for later in steps[position:])
        if share < _LEAST_USEFUL:
            results[step.title] = (Status.INCOMPLETE, "No time was left for it.")
            continue
        command = ["-m", step.module, *step.arguments, *shared, "--time-limit", f"{share - _WIND_DOWN:.0f}"]
        typer.echo(f"python {' '.join(command)}")
        log.write(f"\n$ python {' '.join(command)}\n")
        log.flush()
        start = log.tell()
        status = Status(run_command([sys.executable, *command], share, log))
        log.seek(start)
        results[step.title] = (status, log.read())
    return results


def run_command(command: list[str], seconds: float, log: IO[str]) -> int:
    """Ask it to stop shortly before its time is up; then end it, and whatever it started."""
    with subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as process:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds - _WIND_DOWN / 3)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_WIND_DOWN / 3)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode if process.returncode in (0, 1) else 2


def main(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the records and the log.")],
    tune: Annotated[bool, typer.Option(help="Search plans, in place of the check and FlexAttention.")] = False,
    device: Annotated[Device, typer.Option(help="cpu rehearses the run in the interpreter.")] = Device.cuda,
    seconds: Annotated[float, typer.Option(min=0, help="The time limit of the whole run.")] = SECONDS,
) -> None:
    """Check and benchmark within a time limit. Exit status: 0 all passed, 1 something failed, 2 incomplete."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        out.mkdir(parents=True, exist_ok=True)
        log = (out / "log.txt").open("a+", encoding="utf-8", errors="replace")
    except OSError as error:
        typer.echo(f"{out} cannot be written: {error.strerror}", err=True)
        raise typer.Exit(Status.INCOMPLETE.value) from error
    if tune:
        os.environ["RUDNN_PLANS"] = str(out.resolve() / "plans.json")
    shared = ["--device", device.value, "--history", str(out)]
    with log:
        results = run_steps(steps_for(tune), shared, seconds, log)
    for title, (status, output) in results.items():
        typer.echo(f"\n== {title}: {'passed' if status is Status.PASSED else status.name}")
        typer.echo("\n".join(line[:160] for line in output.splitlines()[-_SUMMARY_LINES:]))
    statuses = [status for status, _ in results.values()]
    overall = Status.worst(statuses)
    typer.echo("\n" + overall.line(f"{statuses.count(Status.PASSED)} of {len(statuses)} steps passed"))
    typer.echo(f"The records and the whole log are in {out}")
    raise typer.Exit(overall.value)


if __name__ == "__main__":
    typer.run(main)
