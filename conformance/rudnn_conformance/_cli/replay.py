"""rudnn replay."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._errors import CannotRunError


def replay(
    case: Annotated[str, typer.Argument(metavar="CASE", help="The token that a report printed, or a file with one.")],
    subject: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Run it on this function, not on the one that it names.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the case as editable JSON.")] = None,
    device: options.CheckDeviceOption = options.CheckDevice.auto,
    timeout: options.TimeoutOption = None,
) -> None:
    """Rerun one case. This imports and calls the function that the case names."""
    from rudnn_conformance._workers.processes import start_server

    start_server()

    from rudnn_conformance._check.findings import Finding
    from rudnn_conformance._check.isolation import Isolated, SuiteError
    from rudnn_conformance._check.replay import document, read_case
    from rudnn_conformance._check.requests import CaseRequest, SuiteRun
    from rudnn_conformance._reporting import terminal

    suite_run, description = read_case(case, options.chosen_device(device, own_kernels=False))
    options.chosen_device(device, own_kernels=not (subject or suite_run.settings.foreign))
    if subject:
        if suite_run.load_suite().subject is None:
            raise CannotRunError(f"--subject does not apply: {suite_run.suite} checks a component, not a function")
        suite_run = SuiteRun(
            suite_run.suite, dataclasses.replace(suite_run.settings, foreign=True), subject, str(Path.cwd())
        )
    elif suite_run.settings.foreign and not suite_run.spec:
        raise CannotRunError("this case was found on a function without an importable name: give it with --subject")
    if save:
        try:
            save.write_text(json.dumps(document(suite_run, description), indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise CannotRunError(f"--save {save} cannot be written: {error.strerror}") from error

    settings = suite_run.settings
    where = f"emulated {settings.emulated}" if settings.emulated else settings.device
    terminal.show(f"Replaying {suite_run.suite} on {suite_run.subject_name} ({where}, {settings.precision})")
    with closing(Isolated(timeout)) as isolated:
        try:
            verdict = isolated.judge(CaseRequest(suite_run, description))
        except SuiteError as error:
            raise CannotRunError(f"this case describes no call that the suite can make: {error}") from error
    if verdict.mismatch:
        terminal.show(f"FAILED: {Finding(suite_run, description, verdict.mismatch)}")
        raise typer.Exit(1)
    if verdict.outcome != "passed":
        raise CannotRunError(f"the case was {verdict.outcome.replace('_', ' ')}: {verdict.reason}")
    figure = "exact" if verdict.worst_ratio is None else f"error / bound {verdict.worst_ratio:.2f}"
    terminal.show(f"PASSED: {figure}\n  case: {description}")
