"""The options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._engine.errors import CannotRunError


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Profile(StrEnum):
    quick = "quick"
    ci = "ci"
    nightly = "nightly"


DEFAULT_HISTORY = Path(".rudnn/history")

DeviceOption = Annotated[Device, typer.Option("--device", help="auto takes a GPU if there is one.")]
ProfileOption = Annotated[Profile, typer.Option("--profile", help="How many cases to draw.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, metavar="N", help="The same seed draws the same cases.")]
HistoryOption = Annotated[Path, typer.Option("--history", metavar="DIR", help="The folder of run records.")]
HistoriesOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--history", metavar="DIR", help=f"A folder of run records; may be repeated. Default: {DEFAULT_HISTORY}"
    ),
]
JunitOption = Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Also write JUnit XML.")]
WorkersOption = Annotated[int, typer.Option("-n", "--workers", min=1, max=256, metavar="N", help="Worker processes.")]


def chosen_device(device: Device) -> str:
    """Either "cpu" or "cuda". Imports torch."""
    from rudnn_conformance._engine.devices import resolve_device

    with bad_arguments():
        return resolve_device(device)


@contextmanager
def bad_arguments() -> Iterator[None]:
    """A ValueError raised inside is about the user's arguments: report its message, with exit status 2."""
    try:
        yield
    except ValueError as error:
        raise CannotRunError(str(error)) from error
