"""What is being checked, in a form that can pass between processes and into a replay token."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rudnn.runtime import SourceLine
from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.script.recording import ScriptedTrial
from rudnn_conformance._check.specs import load_operation, load_subject
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.nan_origin import can_be_traced, traced
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance._judging.verdict import Verdict

CAPTURED_PREFIX = "captured_"  # followed by an operation's key, this names its suite for tensors from a file


@dataclass(frozen=True)
class SuiteRun:
    """One suite on one subject. An empty SPEC stands for something that has no name to import it by."""

    suite: str
    settings: RunSettings
    spec: str = ""  # of a foreign subject
    folder: str = ""  # where the SPECs were given
    operation: str | None = None  # the SPEC of the suite, unless it is one of rudnn's

    @classmethod
    def of_operation(cls, operation: str, settings: RunSettings, spec: str, folder: str) -> "SuiteRun":
        nameless = cls("", settings, spec, folder, operation)
        return dataclasses.replace(nameless, suite=nameless.load_suite().name)

    @property
    def subject_name(self) -> str:
        return self.spec or ("function" if self.settings.foreign else "rudnn")

    def load_suite(self, inputs: str = "") -> Suite:
        """A captured case names its own file, so only the strata need `inputs`."""
        if self.operation is not None:
            with kernels_on(self.settings):  # many kernel modules ask Triton's driver about the GPU on import
                operation = load_operation(self.operation, self.folder)
            if self.suite not in ("", operation.name):
                raise CannotRunError(f"{self.operation} is the operation {operation.name!r}, not {self.suite!r}")
            return operation
        if not self.suite.startswith(CAPTURED_PREFIX):
            return _operations.named(self.suite)
        operation = _operations.operation(self.suite.removeprefix(CAPTURED_PREFIX))
        if (capture := operation.capture) is None:
            raise ValueError(f"{operation.name} cannot be checked on tensors from a file")
        strata = partial(capture.strata, inputs)
        return Suite(self.suite, capture.case_type, strata, capture.check, operation.subject, operation.model)

    def load_subject(self) -> Callable[..., Any] | None:
        """None for rudnn's own."""
        if not self.spec:
            return None
        with kernels_on(self.settings):
            return load_subject(self.spec, self.folder)


@dataclass(frozen=True)
class CaseRequest:
    """One case to be judged."""

    suite_run: SuiteRun
    case: Any
    classify: bool = True
    explain: bool = True
    peer: str = ""  # judge this peer of the suite in place of the subject
    nan_filled: tuple[SourceLine, ...] = ()  # masked loads without `other` that get NaN in place of zeros
    scripted: bool = False  # also put a failure into a script
    traced: bool = False  # also find the kernel line behind a NaN


def judge_request(request: CaseRequest, suite: Suite, subject: Any, **options: Any) -> Verdict:
    settings = request.suite_run.settings
    if request.peer:  # torch's own, which has no kernel to emulate
        subject = suite.peers[request.peer]
        settings = dataclasses.replace(settings, device="cpu") if settings.emulated else settings
    options["nan_filled"] = request.nan_filled
    thoroughness = {"classify": request.classify, "explain": request.explain}
    trial_type = ScriptedTrial if request.scripted else Trial
    verdict = judge(suite, request.case, settings, subject, trial_type, **options | thoroughness)
    if request.traced and verdict.mismatch and can_be_traced(verdict.mismatch, settings):
        again = partial(judge, suite, request.case, subject=subject, classify=False, explain=False, **options)
        verdict.mismatch = traced(verdict.mismatch, settings, again)
    return verdict
