"""rudnn check and rudnn replay: from the arguments to a job, or to one case."""

import inspect
import os
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rudnn_conformance._cases.supports import ALWAYS, DTYPE_NAMES, FEATURES, LAYOUTS, Supports
from rudnn_conformance._cli import options
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._operations import FOLDERS, REGISTERED
from rudnn_conformance._plain import unusual_fields
from rudnn_conformance._workers.processes import start_server

_KEYS = sorted(REGISTERED)
_SUITES = f"{', '.join(FOLDERS)}, or one suite of the table. Default: all."
_WORKERS = "Worker processes. Default: up to 4 if emulating or interpreting all suites, else 1."
_SIGNATURE = "Your attention function has the arguments and conventions of FlashAttention 2."
_ALWAYS = f"Every call of your attention function must have these features: {', '.join(ALWAYS)}."
_MULTIPLE = "Your attention function takes only lengths that are multiples of N."
_MAX_QUERIES = "Your paged attention takes at most N queries for each item: 1 if it only decodes."
_INPUTS = "Check on tensors from your model (safetensors)."
_KNOWN = "Accept the failures that this file lists."
_WRITE_KNOWN = "As --known, and then add this run's new failures to the file."


class Precision(StrEnum):
    strict = "strict"
    relaxed = "relaxed"


def _with_a_flag_for_each_operation(command: Callable[..., None]) -> Callable[..., None]:
    """In place of its `**flagged`, and after its first parameter."""
    first, *others, _ = inspect.signature(command).parameters.values()
    flags = []
    for key in _KEYS:
        described = f"Check your own function, with the signature of {REGISTERED[key].like}."
        command.__annotations__[key] = hint = Annotated[str | None, typer.Option(metavar="SPEC", help=described)]
        flags.append(first.replace(name=key, annotation=hint))
    vars(command)["__signature__"] = inspect.Signature([first, *flags, *others])
    return command


def _declared(what: str) -> Any:
    return typer.Option(metavar="A,B", help=f"Your function takes only these {what}.")


@_with_a_flag_for_each_operation
def check(
    suites: Annotated[list[str] | None, typer.Argument(metavar="SUITE", help=_SUITES)] = None,
    operation: Annotated[str | None, typer.Option(metavar="SPEC", help="An Operation of your own.")] = None,
    subject: Annotated[str | None, typer.Option(metavar="SPEC", help="The function that --operation checks.")] = None,
    inputs: Annotated[Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help=_INPUTS)] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="The class required. Default: relaxed for yours, strict for rudnn's.")
    ] = None,
    dtypes: Annotated[str | None, _declared(f"types: {', '.join(DTYPE_NAMES)}")] = None,
    head_sizes: Annotated[str | None, _declared("head sizes")] = None,
    page_sizes: Annotated[str | None, _declared("page sizes")] = None,
    features: Annotated[str | None, _declared(f"features, or none: {', '.join(FEATURES)}")] = None,
    always: Annotated[str | None, typer.Option(metavar="A,B", help=_ALWAYS)] = None,
    length_multiple: Annotated[int, typer.Option(metavar="N", help=_MULTIPLE)] = 1,
    max_queries: Annotated[int | None, typer.Option(metavar="N", help=_MAX_QUERIES)] = None,
    layouts: Annotated[str | None, _declared(f"layouts: {', '.join(LAYOUTS)}")] = None,
    align: Annotated[str, typer.Option(help="Its causal mask: upper_left or lower_right.")] = "upper_left",
    gradients: Annotated[
        bool | None, typer.Option("--gradients/--no-gradients", help="Whether it has a backward pass. Default: it has.")
    ] = None,
    empty_rows: Annotated[bool, typer.Option(help="Whether it takes rows with no visible key.")] = True,
    tf32: Annotated[bool, typer.Option(help="Whether it may compute float32 products in TF32.")] = False,
    signature: Annotated[str | None, typer.Option(metavar="flash_attn", help=_SIGNATURE)] = None,
    device: options.CheckDeviceOption = options.CheckDevice.auto,
    profile: options.ProfileOption = options.Profile.quick,
    seed: options.SeedOption = 0,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    junit: options.JunitOption = None,
    workers: Annotated[int | None, options.workers(_WORKERS)] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run part I of N, counted from 1.")] = "1/1",
    timeout: options.TimeoutOption = None,
    time_limit: options.TimeLimitOption = None,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failure.")] = False,
    known: Annotated[Path | None, typer.Option(metavar="FILE", help=_KNOWN)] = None,
    write_known: Annotated[Path | None, typer.Option(metavar="FILE", help=_WRITE_KNOWN)] = None,
    **flagged: str | None,
) -> None:
    """Run the conformance suites and record the run.

    SPEC is package.module:name or path/to/file.py:name.
    """
    given = {key: flagged[key] for key in _KEYS} | {"operation": operation, "subject": subject}
    specs = {key: _plain_spec(spec) for key, spec in given.items() if spec is not None}
    lists = {"dtypes": dtypes, "head_sizes": head_sizes, "features": features, "layouts": layouts}
    lists |= {"page_sizes": page_sizes, "always": always}
    with options.bad_arguments():
        declared: dict[str, Any] = {name: _split(text) for name, text in lists.items() if text is not None}
        declared |= {"signature": signature, "length_multiple": length_multiple, "max_queries": max_queries}
        supports = Supports(**declared, align=align, gradients=gradients, empty_rows=empty_rows, tf32=tf32)
    _refuse_conflicts(suites or [], specs, inputs, supports)
    part = _parse_shard(shard)
    if write_known and (known or fail_fast or part[1] > 1):
        raise CannotRunError(
            "--write-known reads its file and needs a whole run: drop --known, --fail-fast and --shard"
        )
    if inputs and (known or write_known):
        raise CannotRunError("known failures describe drawn cases, so they do not go with --inputs")
    if write_known and not os.access(write_known if write_known.exists() else write_known.parent, os.W_OK):
        raise CannotRunError(
            f"--write-known {write_known} cannot be written: its folder is missing, or it is read-only"
        )
    run = options.start(device, profile, seed, history, junit, workers or 1, time_limit, own_kernels=not specs)

    from rudnn_conformance._cases.settings import RunSettings
    from rudnn_conformance._check.command import run_job, suite_runs_of
    from rudnn_conformance._check.examples import Examples
    from rudnn_conformance._check.job import CheckJob
    from rudnn_conformance._check.known.entries import Known
    from rudnn_conformance._check.known.file import read_known

    usual = "relaxed" if specs else "strict"
    required = precision.value if precision else usual
    settings = RunSettings(
        profile=run.profile, seed=seed, device=run.device, precision=required, foreign=bool(specs), supports=supports
    )
    if workers is None:
        # Only these runs are long enough to pay for starting workers. On a GPU they would compete for its memory.
        is_long = not inputs and (settings.emulated or (settings.device == "cpu" and not (suites or specs)))
        workers = options.FEW_WORKERS if is_long else 1
    path = str(inputs.resolve()) if inputs else ""
    with options.bad_arguments():
        suite_runs = suite_runs_of(settings, suites or [], specs, path)
    listed = read_known(file, may_be_new=not known) if (file := known or write_known) else Known()
    examples = None if inputs else Examples(history)
    job = CheckJob(suite_runs, path, part, workers, timeout, run.deadline, examples, listed, fail_fast)

    selection = [*dict.fromkeys(suites or []), *(f"{_flag(key)} {spec}" for key, spec in specs.items())]
    selection += [f"--inputs {_plain_path(inputs)}"] if inputs else []
    selection += [f"--device {settings.emulated}"] if settings.emulated else []
    selection += [f"--precision {required}"] if required != usual else []
    selection += [f"{name}={value}" for name, value in unusual_fields(supports).items()]
    raise typer.Exit(run_job(job, settings, selection, run, write_known))


def replay(
    case: Annotated[str, typer.Argument(metavar="CASE", help="A failure's name or token, or a file with a case.")],
    subject: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Run it on this function, not on the one that it names.")
    ] = None,
    operation: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Where an operation of your own is now, if it has moved.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the case as editable JSON.")] = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a program that shows the failure without rudnn.")
    ] = None,
    history: options.HistoryOption = options.DEFAULT_HISTORY,
    device: options.CheckDeviceOption = options.CheckDevice.auto,
    timeout: options.TimeoutOption = None,
) -> None:
    """Rerun one case. This imports and calls the function that the case names."""
    start_server()

    from rudnn_conformance._check.case_file import read_case
    from rudnn_conformance._check.names import look_up
    from rudnn_conformance._check.replay import replay_case

    if recorded := look_up(case, history):
        case, timeout = recorded.token, timeout or recorded.timeout
        if recorded.emulated and device == options.CheckDevice.auto:
            device = options.CheckDevice(recorded.emulated)
    suite_run, description = read_case(case, options.chosen_device(device, own_kernels=False), subject, operation)
    options.chosen_device(device, own_kernels=not suite_run.settings.foreign)
    raise typer.Exit(replay_case(suite_run, description, save, timeout, script))


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _plain_spec(spec: str) -> str:
    place, _, name = spec.rpartition(":")
    return f"{_plain_path(Path(place))}:{name}" if place.endswith(".py") else spec


def _plain_path(path: Path) -> Path:
    """One spelling for a file under the working folder, since only runs of the same selection are compared."""
    whole = Path(os.path.realpath(path.parent), path.name)
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else path


def _split(text: str) -> list[str | int]:
    words = text.replace(",", " ").split()
    return [int(word) if word.isdecimal() else word for word in words if word != "none"]


def _refuse_conflicts(suites: list[str], specs: dict[str, str], inputs: Path | None, supports: Supports) -> None:
    flags = f"{', '.join(map(_flag, _KEYS[:-1]))} or {_flag(_KEYS[-1])}"
    for key, spec in specs.items():
        if not re.fullmatch(r".+:.+", spec):
            raise CannotRunError(f"{_flag(key)} got {spec!r}; write package.module:name or path/to/file.py:name")
    if spec_like := next((suite for suite in suites if ":" in suite or suite.endswith(".py")), None):
        raise CannotRunError(f"{spec_like!r} is not a suite; to check your own function, put {flags} before its SPEC")
    if {*specs} - {*_KEYS} and ({*specs} != {"operation", "subject"} or inputs):
        raise CannotRunError(f"--operation and --subject go together, and not with --inputs, {flags}")
    if {*suites} - {*specs} and (specs or inputs):
        raise CannotRunError("SUITE chooses among rudnn's own kernels, so it does not go with a SPEC or --inputs")
    if inputs and len(specs) > 1:
        raise CannotRunError("--inputs holds the tensors of one call, so it goes with one SPEC at most")
    if inputs and supports.narrows_calls:
        raise CannotRunError(
            "--always, --length-multiple and --max-queries shape drawn cases, so they do not go with --inputs"
        )
    if supports != Supports(gradients=supports.gradients or not inputs) and not specs:
        raise CannotRunError(f"declaring what is supported needs a function: give it with {flags}")


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise CannotRunError(f"--shard got {text!r}; accepted is I/N with I from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])
