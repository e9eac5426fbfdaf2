"""A workload's series in the record: before it has run, and afterwards."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rudnn.runtime import Plan
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance.history import Evidence, Failure, Outcome, Series

ENDED_FIRST = "the run ended first"


def not_run(suite: str, evidence: Evidence, **fields: Any) -> Series:
    return Series(suite, evidence, "not_run", reason=ENDED_FIRST, **fields)


def blank_of(workload: Workload, evidence: Evidence, **fields: Any) -> Series:
    """Not run, and named after the workload except where `fields` say otherwise."""
    name = {"case": workload.case, "length": workload.length, "dtype": workload.type_name}
    return not_run(workload.suite, evidence, **name | fields)


def judged(blank: Series, failures: Sequence[Failure], **fields: Any) -> Series:
    """The series once it has run. It passed unless there are failures."""
    outcome: Outcome = "failed" if failures else "passed"
    return dataclasses.replace(blank, outcome=outcome, reason="", failures=tuple(failures), **fields)


def plan_text(plan: Plan) -> str:
    words = [f"{plan.rows}×{plan.cols}×{plan.depth}", f"{plan.warps} warps", f"{plan.stages} stages"]
    words += [f"{plan.splits} splits"] * (plan.splits > 1)
    words += [f"{plan.warp_groups} warp groups"] * (plan.warp_groups > 0)
    return ", ".join(words + [name for name in ("descriptors", "pack_heads") if getattr(plan, name)])
