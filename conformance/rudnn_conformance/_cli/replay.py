"""rudnn replay"""

from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._workers.processes import start_server


def replay(
    case: Annotated[str, typer.Argument(metavar="CASE", help="The token that a report printed, or a file with one.")],
    subject: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Run it on this function, not on the one that it names.")
    ] = None,
    operation: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Where an operation of your own is now, if it has moved.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the case as editable JSON.")] = None,
    device: options.CheckDeviceOption = options.CheckDevice.auto,
    timeout: options.TimeoutOption = None,
) -> None:
    """Rerun one case. This imports and calls the function that the case names."""
    start_server()

    from rudnn_conformance._check.case_file import read_case
    from rudnn_conformance._check.replay import replay_case

    suite_run, description = read_case(case, options.chosen_device(device, own_kernels=False), subject, operation)
    options.chosen_device(device, own_kernels=not suite_run.settings.foreign)
    raise typer.Exit(replay_case(suite_run, description, save, timeout))
