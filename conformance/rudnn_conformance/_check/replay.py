"""`rudnn replay`: one case again, in a child process."""

import json
from contextlib import closing
from pathlib import Path

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.case_file import document
from rudnn_conformance._check.isolation import Isolated
from rudnn_conformance._check.requests import CaseRequest, SuiteRun
from rudnn_conformance._check.results.causes import RunEvidence
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._check.results.sightings import Sighting
from rudnn_conformance._check.script.writing import write_script
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._reporting import terminal
from rudnn_conformance._reporting.status import Status
from rudnn_conformance._workers.pool import JobError, Worker


def replay_case(
    suite_run: SuiteRun, case: Case, save: Path | None, timeout: float | None, script: Path | None = None
) -> Status:
    if save:
        try:
            save.write_text(json.dumps(document(suite_run, case), indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise CannotRunError(f"--save {save} cannot be written: {error.strerror}") from error

    settings = suite_run.settings
    where = f"emulated {settings.emulated}" if settings.emulated else settings.device
    terminal.show(f"Replaying {suite_run.suite} on {suite_run.subject_name} ({where}, {settings.precision})")
    with closing(Worker()) as worker:
        try:
            request = CaseRequest(suite_run, case, scripted=script is not None, traced=True)
            verdict = Isolated(worker, timeout).judge(request)
        except JobError as error:
            raise CannotRunError(f"this case describes no call that the suite can make: {error}") from error
    if verdict.mismatch:
        evidence = RunEvidence([Sighting.of(suite_run, case, verdict)])
        terminal.show(Status.FAILED.line(str(evidence.vetted(Finding(suite_run, case, verdict.mismatch)))))
        if script:
            terminal.show(write_script(script, suite_run, case, verdict))
        return Status.FAILED
    if verdict.outcome != "passed":
        raise CannotRunError(f"the case was {verdict.outcome.replace('_', ' ')}: {verdict.reason}")
    figure = "exact" if verdict.worst_ratio is None else f"error / bound {verdict.worst_ratio:.2f}"
    terminal.show(Status.PASSED.line(f"{figure}\n  case: {case}"))
    if script:
        raise CannotRunError("no script was written: the case passes, so there is no failure to show")
    return Status.PASSED
