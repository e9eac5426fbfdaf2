"""Run a suite in this process: the Python entry points."""

import os
import threading
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.report import Report
from rudnn_conformance._check.requests import CaseRequest, SuiteRun, judge_request
from rudnn_conformance._check.subjects import spec_of
from rudnn_conformance._devices.choosing import resolve_device
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.verdict import Verdict

_EVERYTHING = Supports()
_ONE_AT_A_TIME = threading.RLock()  # a trial sets torch's process-wide flags


def run_suite(suite: Suite, settings: RunSettings, subject: Callable[..., Any] | None = None) -> Report:
    """Check `subject`, or else rudnn's own kernel."""

    def judge(request: CaseRequest) -> Verdict:
        with _ONE_AT_A_TIME:
            return judge_request(request, suite, subject)

    suite_run = SuiteRun(suite.name, settings, spec_of(subject) if subject else "", str(Path.cwd()))
    batches = draw_batches(suite, settings)
    report, checker = Report({suite.name: suite_run}, batches), Checker(judge)
    for batch in chain(batches, report.added_batches()):
        report.add(batch.series, batch.name, checker.run(suite_run, batch))
    return report


class CheckFunction(Protocol):
    def __call__(
        self,
        fn: Callable[..., Any],
        *,
        profile: str = "quick",
        precision: str = "relaxed",
        seed: int = 0,
        device: str = "auto",
        supports: Supports = _EVERYTHING,
    ) -> Report: ...


def _check_function(operation: str, signature: str) -> CheckFunction:
    def check(
        fn: Callable[..., Any],
        *,
        profile: str = "quick",
        precision: str = "relaxed",
        seed: int = 0,
        device: str = "auto",
        supports: Supports = _EVERYTHING,
    ) -> Report:
        if not callable(fn):
            raise TypeError(f"fn must be a function like {signature}, got {type(fn).__name__}")
        if not isinstance(supports, Supports):
            raise TypeError(f"supports must be a rudnn_conformance.Supports, got {type(supports).__name__}")
        device = resolve_device(device, own_kernels=False)
        settings = RunSettings(
            profile=profile, seed=seed, device=device, precision=precision, foreign=True, supports=supports
        )
        report = run_suite(_operations.operation(operation), settings, fn)
        if not report.passed and "PYTEST_CURRENT_TEST" in os.environ:
            print(report)  # pytest cuts a repr short, but shows all that a failing test printed
        return report

    check.__name__ = check.__qualname__ = f"check_{operation}"
    check.__doc__ = f"""Hold `fn`, which has the signature of {signature}, to the exact model.

    profile: "quick", "ci" or "nightly". precision: the class required, "strict" or "relaxed".
    device: "auto", "cpu" or "cuda"; or "sm_90" or "sm_80", to compile for that GPU and emulate it on the CPU.
    supports: what `fn` declares; it is sent nothing else.
    Returns a report with `.passed` and a readable `str()`. Under pytest, one that did not pass is also printed.
    """
    return check


check_attention = _check_function("attention", "torch.nn.functional.scaled_dot_product_attention")
check_linear = _check_function("linear", "torch.nn.functional.linear")
check_conv2d = _check_function("conv2d", "torch.nn.functional.conv2d")
check_softmax = _check_function("softmax", "torch.softmax")
