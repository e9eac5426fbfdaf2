"""What is being checked: a suite, its subject and what is asked of it, in a form that can pass between processes."""

from dataclasses import dataclass
from typing import Any

from rudnn_conformance._cases.settings import RunSettings


@dataclass(frozen=True)
class SuiteRun:
    suite: str
    settings: RunSettings
    spec: str = ""  # names a foreign subject, where it has a name
    folder: str = ""  # where that SPEC was given

    @property
    def subject_name(self) -> str:
        return self.spec or ("function" if self.settings.foreign else "rudnn")


@dataclass(frozen=True)
class CaseRequest:
    """One case to be judged."""

    suite_run: SuiteRun
    case: Any
    classify: bool = True
    explain: bool = True
    peer: str = ""  # judge this peer of the suite in place of the subject
