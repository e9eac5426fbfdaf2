"""A step of `make gpu`: run a few cases on the GPU and in the emulator, and record how far their results agree."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from rudnn import runtime
from rudnn_conformance._cases.settings import EMULATED, RunSettings
from rudnn_conformance._devices.choosing import evidence_of, gpu_name, resolve_device
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance._performance.make_gpu.sampling import DrawnCase, all_cases
from rudnn_conformance._performance.workloads.series import ENDED_FIRST, judged, not_run
from rudnn_conformance._reporting.recorded import reported
from rudnn_conformance._reporting.run_options import Device
from rudnn_conformance._reporting.status import Status
from rudnn_conformance._reporting.text import aligned
from rudnn_conformance.history import Failure, Outcome, Recorder, Series, start_run

SUBJECT = "rudnn beside its emulation"
_SUITES = ("linear", "scaled_dot_product_attention", "softmax", "conv2d")
Agreement = tuple[Outcome, str, dict[str, float]]  # the outcome, why, and the figures

_COLUMNS = (("equal_share", ".2%"), ("difference_over_error", ".3f"))


@dataclass
class Results:
    verdict: Verdict = field(default_factory=Verdict)
    got: list[torch.Tensor] = field(default_factory=list)
    exact: list[torch.Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, drawn: DrawnCase, device: str) -> "Results":
        def observe(_: str, got: torch.Tensor, exact: torch.Tensor) -> None:
            results.got.append(got.cpu().double().flatten())
            results.exact.append(exact.cpu().double().flatten())

        results = cls()
        results.verdict = judge(drawn.batch.suite, drawn.case, RunSettings(device=device), observer=observe)
        return results


def chosen_cases() -> list[DrawnCase]:
    """The fixed case of each operation and type: the check has just compiled it, and its values round."""
    tracked = [drawn for drawn in all_cases(RunSettings(), _SUITES) if drawn.batch.stratum.tracked]
    first = {(drawn.case.dtype, _SUITES.index(drawn.batch.suite.name)): drawn for drawn in reversed(tracked)}
    return [first[key] for key in sorted(first)]


def compare(real: Results, emulated: Results) -> Agreement:
    """Differences within the bound are measured, and are no failure."""
    for where, results in (("on the device", real), ("in the emulator", emulated)):
        if results.verdict.mismatch:
            return "failed", f"{where}: {results.verdict.mismatch.message}", {}
        if results.verdict.outcome != "passed":
            return "not_run", f"{where}: {results.verdict.reason}", {}
    got, theirs, exact = (torch.cat(parts) for parts in (real.got, emulated.got, real.exact))
    finite = exact.isfinite()
    error, difference = (float((got - other)[finite].square().sum().sqrt()) for other in (exact, theirs))
    equal = (got == theirs) | (got.isnan() & theirs.isnan())
    figures = {"elements": len(got), "equal_share": float(equal.double().mean())}
    return "passed", "", figures | ({"difference_over_error": difference / error} if error else {})


def _series(drawn: DrawnCase, device: str, target: str, agreement: Agreement) -> Series:
    (suite, dtype, case), (outcome, why, figures) = drawn.batch.series, agreement
    blank = not_run(suite, evidence_of(device), subject=SUBJECT, case=case, dtype=dtype, notes={"emulated": target})
    if outcome == "not_run":
        return replace(blank, reason=why)
    failures = [Failure("agreement", why, str(drawn.case))] if outcome == "failed" else []
    return judged(blank, failures, cases=1, figures=figures)


def _report(device: str, target: str, results: Sequence[Series]) -> str:
    rows: list[tuple[str, ...]] = [("suite", "type", "outcome", "equal", "difference/error", "")]
    for series in results:
        shown = [format(series.figures[name], style) if name in series.figures else "-" for name, style in _COLUMNS]
        why = series.failures[0].message if series.failures else series.reason
        rows.append((series.suite, series.dtype, series.outcome.replace("_", " "), *shown, why))
    return f"The {evidence_of(device)}'s results beside those of an emulated {target}\n{aligned(rows)}"


def main(
    history: Annotated[Path, typer.Option(metavar="DIR", help="The folder of run records.")] = Path(".rudnn/history"),
    device: Annotated[Device, typer.Option(help="cpu rehearses with the interpreter.")] = Device.cuda,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="Start no case after that.")] = math.inf,
) -> None:
    """Exit status: 0 both pass every case, 1 one of them fails a case, 2 incomplete."""
    deadline = time.monotonic() + time_limit
    try:
        where = resolve_device(device)
    except ValueError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(Status.INCOMPLETE.value) from error
    target = runtime.target_of(torch.device(where)).name
    if target not in EMULATED:
        typer.echo(f"There is nothing to compare: {target} is not emulated.")
        return
    cases = chosen_cases()
    recorder = Recorder(history, start_run("check", gpu=gpu_name(where), selection=["agreement"]))
    recorder.add(*(_series(drawn, where, target, ("not_run", ENDED_FIRST, {})) for drawn in cases))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a step which overruns still reports
    with reported(recorder, partial(_report, where, target)), suppress(KeyboardInterrupt):
        for drawn in cases:
            if time.monotonic() < deadline:
                agreement = compare(Results.of(drawn, where), Results.of(drawn, target))
                recorder.add(_series(drawn, where, target, agreement))


if __name__ == "__main__":
    typer.run(main)
