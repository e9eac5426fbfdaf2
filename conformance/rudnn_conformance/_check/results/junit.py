"""rudnn check: a run as JUnit tests, however early it ended."""

from collections import Counter
from collections.abc import Sequence

from rudnn_conformance._check.batches import Batch
from rudnn_conformance._check.known.entries import Known
from rudnn_conformance._check.results.findings import Finding
from rudnn_conformance._check.results.report import Report
from rudnn_conformance._check.results.tally import Tally
from rudnn_conformance._reporting.junit import Entry
from rudnn_conformance._reporting.status import Status

_GROUP = "rudnn_conformance.test_conformance"


def entries_of(report: Report, planned: Sequence[Batch], errors: Sequence[str]) -> list[Entry]:
    """One for each batch. A run that neither passed nor failed has an error too, since skipped tests look green."""
    reached = Counter(name for name, _ in report.batches)
    unreached = Counter(batch.name for batch in planned) - reached
    entries = [_entry(name, tally, report.failures_in(tally), report.known) for name, tally in report.batches]
    entries += [Entry(_GROUP, _test_name(name), skipped="not run: not reached") for name in unreached.elements()]
    if errors or (planned and report.status is Status.INCOMPLETE):
        entries.append(Entry(_GROUP, "verdict", error="\n".join([report.verdict(), *errors[:1]])))
    elif report.status is Status.PASSED and not report.passed:
        entries.append(Entry(_GROUP, "verdict", skipped=report.verdict()))
    return entries


def _entry(name: str, tally: Tally, findings: Sequence[Finding], known: Known) -> Entry:
    is_skipped = not findings and (not tally.checked or tally.given_up)
    failures = ["\n\n".join(map(str, findings))] if findings else []
    skipped = tally.why_unchecked if is_skipped else None
    if tally.accepted and not findings:  # as pytest shows an expected failure
        skipped = "\n".join(f"known failure: {known.summary(entry)}" for entry in tally.accepted)
    return Entry(
        _GROUP, _test_name(name), failures, skipped=skipped, seconds=tally.seconds, warnings=sorted(tally.warnings)
    )


def _test_name(batch: str) -> str:
    """As pytest spells it."""
    return f"test_conforms[{batch.encode('unicode_escape').decode()}]"
