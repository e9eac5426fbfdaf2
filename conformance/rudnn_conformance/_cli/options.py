"""The options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._reporting.run_options import Device, RunOptions
from rudnn_conformance._workers.processes import CORES, deadline_after, start_server


class CheckDevice(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    sm_80 = "sm_80"
    sm_90 = "sm_90"


class Profile(StrEnum):
    quick = "quick"
    ci = "ci"
    nightly = "nightly"


DEFAULT_HISTORY = Path(".rudnn/history")
FEW_WORKERS = min(CORES, 4)  # for work with models, of which a worker keeps up to a gigabyte


def workers(description: str) -> Any:
    return typer.Option("-n", "--workers", min=1, max=256, metavar="N", help=description)


_AUTO = "auto takes a GPU if there is one."
DeviceOption = Annotated[Device, typer.Option(help=_AUTO)]
CheckDeviceOption = Annotated[CheckDevice, typer.Option(help=f"{_AUTO} sm_80 and sm_90 emulate that GPU on the CPU.")]
ProfileOption = Annotated[Profile, typer.Option(help="How many cases to draw.")]
SeedOption = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed draws the same cases.")]
HistoryOption = Annotated[Path, typer.Option(metavar="DIR", help="The folder of run records.")]
JunitOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")]
WorkersOption = Annotated[int, workers("Worker processes.")]
TimeLimitOption = Annotated[
    float | None, typer.Option(metavar="SECONDS", min=0, help="Stop then; what is left is not run.")
]
TimeoutOption = Annotated[
    float | None, typer.Option(metavar="SECONDS", min=0.01, max=1e6, help="A call that takes longer has hung.")
]


def start(
    device: Device | CheckDevice,
    profile: Profile,
    seed: int,
    history: Path,
    junit: Path | None,
    workers: int,
    time_limit: float | None = None,
    *,
    own_kernels: bool = True,
) -> RunOptions:
    """Start the clock and the workers' server, and check the options. Call this before anything imports torch."""
    deadline = deadline_after(time_limit)
    require_writable("--junit", junit)
    start_server()
    chosen = chosen_device(device, own_kernels=own_kernels)
    return RunOptions(chosen, profile.value, seed, history, junit, workers, deadline)


def require_writable(flag: str, path: Path | None) -> None:
    """Find out now, rather than after the work is done."""
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
    except OSError as error:
        raise CannotRunError(f"{flag} {path} cannot be written: {error.strerror}") from error


def chosen_device(device: Device | CheckDevice, *, own_kernels: bool = True) -> str:
    """With "auto" resolved. Imports torch."""
    from rudnn_conformance._devices.choosing import resolve_device

    with bad_arguments():
        return resolve_device(device, own_kernels=own_kernels)


@contextmanager
def bad_arguments() -> Iterator[None]:
    """A ValueError raised inside is about the user's arguments: report its message, with exit status 2."""
    try:
        yield
    except ValueError as error:
        raise CannotRunError(str(error)) from error
