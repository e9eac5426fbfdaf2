"""The jobs of `rudnn compile`, for a worker process: build a call's kernels and judge them, or count their variants."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rudnn.runtime import Build, Plan, Target, compile_only
from rudnn_conformance import _operations
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.judge import compile_case
from rudnn_conformance._performance.compile.flat import flat_attention
from rudnn_conformance._performance.compile.requirements import WIDE_LOAD, faults_of, hazards_of, is_specialised
from rudnn_conformance._performance.compile.sass import instructions_per_product
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance._performance.workloads.hopper import Hopper
from rudnn_conformance._performance.workloads.series import blank_of, judged, not_run, plan_text
from rudnn_conformance._performance.workloads.serving import Decode, Varlen
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance.history import Failure, Resources, Series

TUNED_TARGET = "sm_90"  # whose half-precision benchmark shapes must do more than build and fit
CONSUMER_TARGETS = ("sm_89", "sm_120")  # on which dense half-precision attention must not spill
LOOP_FIGURE = "loop instructions per tensor-core instruction"
FLAT_FIGURE = "the same for a flat kernel"
VARIANTS = "variants compiled"
# Triton tells three kinds of length apart (1, multiples of 16, others), and short lengths get smaller tiles.
_MOST_EACH = 12
_LENGTHS = (*range(1, 20), *range(20, 600, 13), *range(600, 4097, 152), 1024, 2048, 4096)

_seen: dict[str, Build] = {}  # by variant, since reading a binary takes about as long as finding it in Triton's cache


@dataclass(frozen=True)
class WorkloadJob:
    workload: Workload
    target: str
    is_benchmark: bool

    @property
    def blank(self) -> Series:
        return blank_of(self.workload, "compiled", target=self.target)

    def run(self) -> list[Series]:
        forward, timed = builds_of(self.workload, self.target)
        if not timed:
            raise RuntimeError("the call launched no kernel")
        if isinstance(self.workload, Hopper) and not any(map(is_specialised, timed)):
            raise RuntimeError("the call did not reach the warp-specialised kernel")
        # A benchmark of a backward pass leaves the forward kernel to that of the forward pass.
        builds = timed if self.is_benchmark else forward + timed
        held = self.is_benchmark and self.target == TUNED_TARGET and self.workload.dtype.itemsize == 2
        may_spill = not (self.target in CONSUMER_TARGETS and is_dense_half(self.workload))
        results = _describe(self.blank, builds, self.workload if held else None, may_spill)
        if held and _has_flat_twin(self.workload):
            figures = results[0].figures | {FLAT_FIGURE: flat_loop_cost(self.workload, builds[0].plan)}
            results[0] = dataclasses.replace(results[0], figures=figures)
        return results


@dataclass(frozen=True)
class DrawnJob:
    """A case of the conformance suites: the interpreter accepts code that the compiler rejects."""

    suite: str
    case: Case
    number: int
    target: str

    @property
    def blank(self) -> Series:
        case = f"drawn case {self.number}"
        return not_run(self.suite, "compiled", case=case, dtype=self.case.dtype, target=self.target)

    def run(self) -> list[Series]:
        # Whether it fits is not asked: a case may force a plan that no planner would choose.
        builds = compile_case(_operations.named(self.suite), self.case, RunSettings(), self.target)
        binaries = {build.variant: inspected(build) for build in builds}.values()
        hazards = [hazard for build in binaries for hazard in hazards_of(build)]
        failures = [dataclasses.replace(hazard, case=repr(self.case)) for hazard in hazards]
        return [judged(self.blank, failures, cases=len(builds))]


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


def builds_of(workload: Workload, target: Target | str, dry_run: bool = False) -> tuple[list[Build], list[Build]]:
    """The kernels that run before the timed call, and those of the call itself."""
    tensors = WorkloadTensors(workload, "cpu", blank=True)
    with compile_only(target, dry_run=dry_run) as builds, workload.planned():
        call = tensors.prepare(workload.subject)
        before = len(builds)
        call()
    return builds[:before], builds[before:]


def inspected(build: Build) -> Build:
    """A build of the same binary, which may have been disassembled already."""
    return _seen.setdefault(build.variant, build)


def flat_loop_cost(workload: Workload, plan: Plan) -> float:
    inputs = WorkloadTensors(workload, "cpu", blank=True).inputs
    with compile_only(TUNED_TARGET) as builds:
        flat_attention(inputs["q"], inputs["k"], inputs["v"], plan)
    return instructions_per_product(inspected(builds[0]).assembly) or math.nan


def benchmark_targets(workload: Workload) -> tuple[str, ...]:
    return TUNED_TARGET, *(CONSUMER_TARGETS if is_dense_half(workload) else ())


def is_dense_half(workload: Workload) -> bool:
    """Whether it is half-precision attention with no option but `causal`, at a size that fills a GPU."""
    is_plain = isinstance(workload, Attention) and not workload.option and workload.pattern in ("full", "causal")
    return is_plain and workload.dtype.itemsize == 2 and workload.clock == "device"


def _has_flat_twin(workload: Workload) -> bool:
    return is_dense_half(workload) and not workload.backward and (workload.length or 0) % 256 == 0


def _describe(blank: Series, builds: list[Build], held_as: Workload | None, may_spill: bool) -> list[Series]:
    """A series for each launch."""
    faults = faults_of([inspected(build) for build in builds], held_as, may_spill)
    launches: Counter[str] = Counter()
    results = []
    for build, failures in zip(builds, faults, strict=True):
        launches[build.kernel] += 1
        kernel = build.kernel.strip("_") + (f" {launches[build.kernel]}" if launches[build.kernel] > 1 else "")
        results.append(_kernel_series(blank, kernel, build, failures))
    return results


def _kernel_series(blank: Series, kernel: str, build: Build, failures: list[Failure]) -> Series:
    needs = inspected(build).resources
    figures: dict[str, float] = {}
    if build.target.is_nvidia:
        figures["wide or descriptor loads"] = needs.count(WIDE_LOAD)
        if cost := instructions_per_product(inspected(build).assembly):
            figures[LOOP_FIGURE] = cost
    opcodes = "+".join(name for name in ("HGMMA", "UTCHMMA", "HMMA", "v_mfma") if needs.count(name))
    used = Resources(needs.registers, needs.spilled_bytes, needs.shared_memory, needs.tensor_core_instructions, opcodes)
    notes = {"plan": plan_text(build.plan), "variant": build.variant[:12]}
    case = f"{blank.case}, {kernel}"
    return judged(blank, failures, case=case, cases=1, resources=used, figures=figures, notes=notes)
