"""The example database: cases that failed in a nightly run, kept beside the history and tried first ever after.

Each entry is a case file. Hypothesis's own entries are lists of choices, which come to mean another case when a
stratum changes, and it deletes them once they pass.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from hypothesis.database import DirectoryBasedExampleDatabase

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.case_file import case_in, document
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._plain import to_plain


class Examples:
    def __init__(self, history: Path) -> None:
        self.folder = history / "examples"
        self._database = DirectoryBasedExampleDatabase(self.folder)
        self.warnings: list[str] = []

    def save(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            key, entry = _key(finding.suite_run), json.dumps(document(finding.suite_run, finding.case)).encode()
            self._database.save(key, entry)
            if entry not in self._database.fetch(key):  # Hypothesis keeps quiet about that
                self.warnings.append(f"a failing case could not be saved in {self.folder}")

    def cases_of(self, suite_run: SuiteRun, case_type: type[Case]) -> list[Case]:
        cases = set()
        for entry in self._database.fetch(_key(suite_run)) if self.folder.is_dir() else ():
            try:
                cases.add(case_in(entry, case_type))
            except CannotRunError as error:
                self.warnings.append(f"a case of {suite_run.suite} in {self.folder} is left out: {error}")
        return sorted(cases, key=str)


def _key(suite_run: SuiteRun) -> bytes:
    """A case may be invalid under other declarations, and too large for another device."""
    settings = suite_run.settings
    return json.dumps([suite_run.suite, suite_run.spec, settings.device, to_plain(settings.supports)]).encode()
