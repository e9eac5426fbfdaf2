"""A step of `make gpu`: run a few cases on the GPU and in the emulator, and record how far their results agree."""

import time
from dataclasses import dataclass, field
from typing import Annotated

import torch
import typer

from rudnn import runtime
from rudnn_conformance._cases.settings import EMULATED, RunSettings
from rudnn_conformance._check.checker import OUT_OF_TIME
from rudnn_conformance._cli import options
from rudnn_conformance._devices.choosing import evidence_of, gpu_name, resolve_device
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance._performance.sampling import DrawnCase, all_cases
from rudnn_conformance._reporting.tables import aligned
from rudnn_conformance.history import Failure, Outcome, Recorder, Series, start_run

SUBJECT = "rudnn beside its emulation"
_SUITES = ("linear", "scaled_dot_product_attention", "softmax", "conv2d")
Agreement = tuple[Outcome, str, dict[str, float]]  # the outcome, why, and the figures

_TOO_LATE: Agreement = ("not_run", OUT_OF_TIME, {})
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


def main(
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    device: Annotated[options.Device, typer.Option(help="cpu rehearses with the interpreter.")] = options.Device.cuda,
    time_limit: options.TimeLimitOption = None,
) -> None:
    """Exit status: 0 both pass every case, 1 one of them fails a case, 2 incomplete."""
    deadline = options.deadline_after(time_limit)
    try:
        where = resolve_device(device)
    except ValueError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(2) from error
    target = runtime.target_of(torch.device(where)).name
    if target not in EMULATED:
        typer.echo(f"There is nothing to compare: {target} is not emulated.")
        return
    recorder = Recorder(history, start_run("check", gpu=gpu_name(where), selection=["agreement"]))
    rows: list[tuple[str, ...]] = [("suite", "type", "outcome", "equal", "difference/error", "")]
    for drawn in chosen_cases():
        suite, dtype, case = drawn.batch.series
        in_time = time.monotonic() < deadline
        outcome, why, figures = compare(Results.of(drawn, where), Results.of(drawn, target)) if in_time else _TOO_LATE
        failures = (Failure("agreement", why, str(drawn.case)),) if outcome == "failed" else ()
        recorder.add(
            Series(
                suite,
                evidence_of(where),
                outcome,
                SUBJECT,
                case,
                dtype=dtype,
                cases=int(outcome != "not_run"),
                reason="" if failures else why,
                failures=failures,
                figures=figures,
                notes={"emulated": target},
            )
        )
        shown = [format(figures[name], style) if name in figures else "-" for name, style in _COLUMNS]
        rows.append((suite, dtype, outcome.replace("_", " "), *shown, why))
    outcomes = {series.outcome for series in recorder.run.series}
    typer.echo(f"The {evidence_of(where)}'s results beside those of an emulated {target}\n{aligned(rows)}")
    typer.echo(f"Recorded in {recorder.finish(complete='not_run' not in outcomes)}")
    raise typer.Exit(1 if "failed" in outcomes else 2 if "not_run" in outcomes else 0)


if __name__ == "__main__":
    typer.run(main)
