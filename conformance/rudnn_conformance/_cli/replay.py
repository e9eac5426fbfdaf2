"""rudnn replay."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._engine.errors import CannotRunError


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
    from rudnn_conformance._engine.processes import start_server

    start_server()

    from rudnn_conformance import _suites
    from rudnn_conformance._cli import terminal
    from rudnn_conformance._engine.candidate import Candidate, Request
    from rudnn_conformance._engine.findings import Finding
    from rudnn_conformance._engine.isolation import Isolated, SuiteError
    from rudnn_conformance._engine.replay import document, read_case

    candidate, description = read_case(case, options.chosen_device(device, own_kernels=False))
    options.chosen_device(device, own_kernels=not (subject or candidate.scope.foreign))
    if subject:
        if _suites.named(candidate.suite).subject is None:
            raise CannotRunError(f"--subject does not apply: {candidate.suite} checks a component, not a function")
        candidate = Candidate(
            candidate.suite, dataclasses.replace(candidate.scope, foreign=True), subject, str(Path.cwd())
        )
    elif candidate.scope.foreign and not candidate.spec:
        raise CannotRunError("this case was found on a function without an importable name: give it with --subject")
    if save:
        try:
            save.write_text(json.dumps(document(candidate, description), indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise CannotRunError(f"--save {save} cannot be written: {error.strerror}") from error

    scope = candidate.scope
    where = f"emulated {scope.emulated}" if scope.emulated else scope.device
    terminal.show(f"Replaying {candidate.suite} on {candidate.subject_name} ({where}, {scope.precision})")
    with closing(Isolated(timeout)) as isolated:
        try:
            verdict = isolated.judge(Request(candidate, description))
        except SuiteError as error:
            raise CannotRunError(f"this case describes no call that the suite can make: {error}") from error
    if verdict.mismatch:
        terminal.show(f"FAILED: {Finding(candidate, description, verdict.mismatch)}")
        raise typer.Exit(1)
    if verdict.outcome != "passed":
        raise CannotRunError(f"the case was {verdict.outcome.replace('_', ' ')}: {verdict.reason}")
    figure = "exact" if verdict.worst_ratio is None else f"error / bound {verdict.worst_ratio:.2f}"
    terminal.show(f"PASSED: {figure}\n  case: {description}")
