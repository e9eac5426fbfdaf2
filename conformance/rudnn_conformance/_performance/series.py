"""A workload's series in the record: before it has run, afterwards, and by name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance.history import Evidence, Failure, Outcome, Series


def not_run(suite: str, evidence: Evidence, **fields: Any) -> Series:
    return Series(suite, evidence, "not_run", reason="the run ended first", **fields)


def blank_of(workload: Workload, evidence: Evidence, **fields: Any) -> Series:
    """Not run, and named after the workload except where `fields` say otherwise."""
    name = {"case": workload.case, "length": workload.length, "dtype": workload.type_name}
    return not_run(workload.suite, evidence, **name | fields)


def judged(blank: Series, failures: Sequence[Failure], **fields: Any) -> Series:
    """The series once it has run. It passed unless there are failures."""
    outcome: Outcome = "failed" if failures else "passed"
    return dataclasses.replace(blank, outcome=outcome, reason="", failures=tuple(failures), **fields)


def name_of(series: Series) -> str:
    workload, _, detail = series.case.partition(", ")
    parts = (series.suite, workload, series.length, series.dtype != "bfloat16" and series.dtype)
    return "/".join(str(part) for part in parts if part) + (f", {detail}" if detail else "")
