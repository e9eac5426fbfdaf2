"""How many kernels a stream of new sequence lengths makes Triton compile."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rudnn_conformance._performance.compile.building import TUNED_TARGET, builds_of
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance._performance.workloads.series import blank_of, judged
from rudnn_conformance._performance.workloads.serving import Decode, Varlen
from rudnn_conformance.history import Failure, Series

VARIANTS = "variants compiled"
# Triton tells three kinds of length apart (1, multiples of 16, others), and short lengths get smaller tiles.
_MOST_EACH = 12
_LENGTHS = (*range(1, 20), *range(20, 600, 13), *range(600, 4097, 152), 1024, 2048, 4096)


@dataclass(frozen=True)
class RecompileJob:
    workload: Workload

    @property
    def blank(self) -> Series:
        case = f"{self.workload.case}, new lengths"
        return blank_of(self.workload, "compiled", case=case, length=None, target=TUNED_TARGET)

    def run(self) -> list[Series]:
        page = getattr(self.workload, "page_size", 0) or 1
        lengths = {length * page for length in _LENGTHS}
        counts = count_variants(dataclasses.replace(self.workload, length=length) for length in lengths)
        failures = [
            Failure("recompiles", f"{len(lengths)} lengths compile {kernel} {count} times; the limit is {_MOST_EACH}")
            for kernel, count in counts.items()
            if count > _MOST_EACH
        ]
        figures = {"lengths": len(lengths), VARIANTS: counts.total(), "most of one kernel": max(counts.values())}
        return [judged(self.blank, failures, cases=len(lengths), figures=figures)]


def recompile_jobs() -> list[RecompileJob]:
    shape: dict[str, Any] = {"length": 0, "heads": 16, "head_size": 128}
    workloads = (
        Attention(batch=2, pattern="causal", backward=True, **shape),
        Attention(batch=2, pattern="padded", option="mask", **shape),
        Varlen(**shape),
        Decode(batch=2, length=0),
        Decode(batch=2, length=0, page_size=16),
    )
    return [RecompileJob(workload) for workload in workloads]


def count_variants(workloads: Iterable[Workload]) -> Counter[str]:
    """By kernel. Nothing is compiled: a dry run only names the variant that each launch would need."""
    variants = set()
    for workload in workloads:
        forward, timed = builds_of(workload, TUNED_TARGET, dry_run=True)
        variants |= {(build.kernel, build.variant) for build in forward + timed}
    return Counter(kernel for kernel, _ in variants)
