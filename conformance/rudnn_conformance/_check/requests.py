"""What is being checked, in a form that can pass between processes and into a replay token."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.verdict import Verdict

CAPTURED_PREFIX = "captured_"  # followed by an operation's key, this names its suite for tensors from a file


@dataclass(frozen=True)
class SuiteRun:
    """One suite on one subject."""

    suite: str
    settings: RunSettings
    spec: str = ""  # names a foreign subject, where it has a name
    folder: str = ""  # where that SPEC was given

    @property
    def subject_name(self) -> str:
        return self.spec or ("function" if self.settings.foreign else "rudnn")

    def load_suite(self, inputs: str = "") -> Suite:
        if self.suite.startswith(CAPTURED_PREFIX):
            return captured_suite(self.suite.removeprefix(CAPTURED_PREFIX), inputs)
        return _operations.named(self.suite)


def captured_suite(key: str, path: str = "") -> Suite:
    """A registered operation on the tensors in a file. A case names its file, so only the strata need `path`."""
    operation = _operations.operation(key)
    if (capture := operation.capture) is None:
        raise ValueError(f"{key} cannot be checked on tensors from a file")
    strata = partial(capture.strata, path)
    return Suite(CAPTURED_PREFIX + key, capture.case_type, strata, capture.check, operation.subject, operation.model)


@dataclass(frozen=True)
class CaseRequest:
    """One case to be judged."""

    suite_run: SuiteRun
    case: Any
    classify: bool = True
    explain: bool = True
    peer: str = ""  # judge this peer of the suite in place of the subject


def judge_request(request: CaseRequest, suite: Suite, subject: Any, **options: Any) -> Verdict:
    settings = request.suite_run.settings
    if request.peer:  # torch's own, which has no kernel to emulate
        subject, settings = (
            suite.peers[request.peer],
            dataclasses.replace(settings, device="cpu") if settings.emulated else settings,
        )
    options |= {"classify": request.classify, "explain": request.explain}
    return judge(suite, request.case, settings, subject, **options)
