"""Run a suite in this process: the Python entry points."""

import inspect
import os
import threading
from collections.abc import Callable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._check.batches import cheapest_first, draw_batches, searches_of
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.requests import CaseRequest, SuiteRun, judge_request
from rudnn_conformance._check.results.report import Report
from rudnn_conformance._check.specs import load_subject, spec_of
from rudnn_conformance._devices.choosing import kernels_on, resolve_device
from rudnn_conformance._judging.suite import Operation, Suite
from rudnn_conformance._judging.verdict import Verdict

_EVERYTHING = Supports()
_ONE_AT_A_TIME = threading.RLock()  # a trial sets torch's process-wide flags


def check(
    operation: Operation,
    fn: Callable[..., Any] | str,
    *,
    profile: str = "quick",
    precision: str = "relaxed",
    seed: int = 0,
    device: str = "auto",
    supports: Supports = _EVERYTHING,
    fail_fast: bool = False,
    signature: str | None = None,
) -> Report:
    """Hold `fn` to the exact model of an operation.

    fn: the function; or "package.module:function" or "path/to/file.py:function", to import it on the pretend GPU.
    profile: "quick", "ci" or "nightly". precision: the class required, "strict" or "relaxed".
    device: "auto", "cpu" or "cuda"; or "sm_90" or "sm_80", to compile for that GPU and emulate it on the CPU.
    supports: what `fn` declares; it is sent nothing else. fail_fast: stop at the first failure.
    signature: "flash_attn" for an attention function with the arguments and conventions of FlashAttention 2.
    Returns a report with `.passed` and a readable `str()`. Under pytest, one that did not pass is also printed.
    """
    if not isinstance(operation, Operation):
        raise TypeError(f"operation must be a rudnn_conformance.suite.Operation, got {type(operation).__name__}")
    if not (callable(fn) or (isinstance(fn, str) and ":" in fn)):
        raise TypeError(f"fn must be a function that computes {operation.name}, or its SPEC, got {type(fn).__name__}")
    if not isinstance(supports, Supports):
        raise TypeError(f"supports must be a rudnn_conformance.Supports, got {type(supports).__name__}")
    supports = supports if signature is None else supports.with_signature(signature)
    operation.require_signature(supports.signature)
    device = resolve_device(device, own_kernels=False)
    settings = RunSettings(
        profile=profile, seed=seed, device=device, precision=precision, supports=supports, foreign=True
    )
    spec = fn if isinstance(fn, str) else ""
    subject = _imported(fn, settings) if isinstance(fn, str) else fn
    report = run_suite(operation, settings, subject, fail_fast, spec)
    if not report.passed and "PYTEST_CURRENT_TEST" in os.environ:
        print(report)  # pytest cuts a repr short, but shows all that a failing test printed
    return report


def _imported(spec: str, settings: RunSettings) -> Callable[..., Any]:
    with _ONE_AT_A_TIME, kernels_on(settings):
        return load_subject(spec, str(Path.cwd()))


@cache
def check_function(key: str) -> Callable[..., Report]:
    """`check` for one registered operation."""

    def bound(fn: Callable[..., Any] | str, **options: Any) -> Report:
        return check(_operations.operation(key), fn, **options)

    bound.__name__ = bound.__qualname__ = f"check_{key}"
    bound.__module__ = "rudnn_conformance"
    opening = f"Hold `fn`, which has the signature of {_operations.REGISTERED[key].like}, to the exact model."
    bound.__doc__ = "\n".join([opening, *(inspect.getdoc(check) or "").splitlines()[1:]])
    signature = inspect.signature(check)
    vars(bound)["__signature__"] = signature.replace(parameters=[*signature.parameters.values()][1:])
    return bound


def run_suite(
    suite: Suite,
    settings: RunSettings,
    subject: Callable[..., Any] | None = None,
    fail_fast: bool = False,
    spec: str = "",
) -> Report:
    """Check `subject`, or else rudnn's own kernel. Its `spec` is looked for, unless that is given."""

    def judge(request: CaseRequest) -> Verdict:
        with _ONE_AT_A_TIME:
            return judge_request(request, suite, subject)

    is_ours = not isinstance(suite, Operation) or _operations.is_registered(suite)
    operation = None if is_ours else spec_of(suite, suite.check, suite.strata, suite.case_type, subject)
    spec = spec or (spec_of(subject) if subject else "")
    suite_run = SuiteRun(suite.name, settings, spec, str(Path.cwd()), operation)
    batches = draw_batches(suite, settings)
    batches = [*cheapest_first(batches), *searches_of(batches, settings)]
    report, checker = Report({suite.name: suite_run}, batches), Checker(judge, fail_fast=fail_fast)
    for batch in chain(batches, report.added_batches()):
        report.add(batch, tally := checker.run(suite_run, batch))
        if fail_fast and tally.findings:
            break
    return report
