"""Compile a workload's kernels for one target and judge what they need. These are jobs for a worker process."""

import dataclasses
import re
from collections import Counter
from dataclasses import dataclass

import torch

from rudnn._runtime import Build, Plan, Target, compile_only
from rudnn_conformance import _suites
from rudnn_conformance._engine.case import Case
from rudnn_conformance._engine.judge import compile_case
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._performance.arena import Arena
from rudnn_conformance._performance.flat import flat_attention
from rudnn_conformance._performance.loops import instructions_per_product, product_loops
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance.history import Failure, Resources, Series

TUNED_TARGET = "sm_90"  # whose half-precision benchmark shapes must do more than build and fit
LOOP_FIGURE = "loop instructions per tensor-core instruction"
FLAT_FIGURE = "the same for a flat kernel"

_WIDE_LOAD = r"UTMALDG|LDG(STS)?\..*128"
_NARROW_LOAD = re.compile(r"LDG\..*[US]16")
_seen: dict[str, Build] = {}  # by variant, since reading a binary takes about as long as finding it in Triton's cache


@dataclass(frozen=True)
class WorkloadJob:
    workload: Workload
    target: str
    is_benchmark: bool

    @property
    def blank(self) -> Series:
        workload = self.workload
        return blank_series(workload.suite, workload.case, workload.type_name, self.target, workload.length)

    def run(self) -> list[Series]:
        forward, timed = builds_of(self.workload, self.target)
        if not timed:
            raise RuntimeError("the call launched no kernel")
        # A benchmark of a backward pass leaves the forward kernel to that of the forward pass.
        builds = timed if self.is_benchmark else forward + timed
        held = self.is_benchmark and self.target == TUNED_TARGET and self.workload.dtype.itemsize == 2
        results = _describe(self.blank, builds, self.workload if held else None)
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
        return blank_series(self.suite, f"drawn case {self.number}", self.case.dtype, self.target)

    def run(self) -> list[Series]:
        # Whether it fits is not asked: a case may force a plan that no planner would choose.
        builds = compile_case(_suites.named(self.suite), self.case, Scope(), self.target)
        return [dataclasses.replace(self.blank, outcome="passed", reason="", cases=len(builds))]


def blank_series(suite: str, case: str, dtype: str, target: str, length: int | None = None) -> Series:
    reason = "the run ended first"
    return Series(suite, "compiled", "not_run", case=case, length=length, dtype=dtype, target=target, reason=reason)


def builds_of(workload: Workload, target: Target | str, dry_run: bool = False) -> tuple[list[Build], list[Build]]:
    """The kernels that run before the timed call, and those of the call itself."""
    arena = Arena(workload, "cpu", blank=True)
    with compile_only(target, dry_run=dry_run) as builds:
        call = arena.prepare(workload.subject)
        before = len(builds)
        call()
    return builds[:before], builds[before:]


def plan_text(plan: Plan) -> str:
    words = [f"{plan.rows}×{plan.cols}×{plan.depth}", f"{plan.warps} warps", f"{plan.stages} stages"]
    words += [f"{plan.splits} splits"] * (plan.splits > 1)
    return ", ".join(words + [name for name, value in vars(plan).items() if value is True])


def inspected(build: Build) -> Build:
    """A build of the same binary, which may have been disassembled already."""
    return _seen.setdefault(build.variant, build)


def faults_of(build: Build, held_as: Workload | None) -> list[Failure]:
    """Every build must fit. One that is held as part of a benchmark must also be built for speed."""
    build = inspected(build)
    needs, faults = build.resources, []
    if not needs.fits:
        limit = f"{needs.shared_memory:,} bytes of shared memory, of {build.target.shared_memory:,}"
        faults.append(Failure("fit", f"does not fit {build.target.name}: it needs {limit}"))
    if held_as is None:
        return faults
    if needs.spilled_bytes:
        faults.append(Failure("spills", f"spills {needs.spilled_bytes} bytes a thread"))
    if held_as.has_large_products and needs.tensor_core_instructions > needs.count("HGMMA"):
        faults.append(Failure("tensor cores", "uses HMMA where HGMMA is possible"))
    if needs.serialised:
        faults.append(Failure("tensor cores", "waits for each HGMMA before it starts the next"))
    if held_as.allows_wide_loads and needs.tensor_core_instructions and (narrow := _narrow_loop_loads(build)):
        faults.append(Failure("loads", f"has {narrow} two-byte loads in its inner loops"))
    return faults


def flat_loop_cost(workload: Workload, plan: Plan) -> float:
    inputs = Arena(workload, "cpu", blank=True).inputs
    with compile_only(TUNED_TARGET) as builds:
        flat_attention(inputs["q"], inputs["k"], inputs["v"], plan)
    return instructions_per_product(inspected(builds[0]).assembly) or torch.nan


def _has_flat_twin(workload: Workload) -> bool:
    is_plain = isinstance(workload, Attention) and not workload.option and workload.pattern in ("full", "causal")
    return is_plain and not workload.backward and workload.clock == "device" and (workload.length or 0) % 256 == 0


def _narrow_loop_loads(build: Build) -> int:
    return sum(
        count for loop in product_loops(build.assembly) for opcode, count in loop.items() if _NARROW_LOAD.match(opcode)
    )


def _describe(blank: Series, builds: list[Build], held_as: Workload | None) -> list[Series]:
    """A series for each kernel. What is asked of the call as a whole is charged to its largest kernel."""
    faults = [faults_of(build, held_as) for build in builds]
    needs = [inspected(build).resources for build in builds]
    if held_as:
        largest = max(
            range(len(builds)), key=lambda at: (needs[at].tensor_core_instructions, needs[at].count(_WIDE_LOAD))
        )
        if held_as.has_large_products and not needs[largest].count("HGMMA"):
            faults[largest].append(Failure("tensor cores", "has no HGMMA"))
        for at, each in enumerate(needs):
            if (
                (at == largest or each.tensor_core_instructions)
                and held_as.allows_wide_loads
                and not each.count(_WIDE_LOAD)
            ):
                faults[at].append(Failure("loads", "has neither 16-byte nor descriptor loads"))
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
        figures["wide or descriptor loads"] = needs.count(_WIDE_LOAD)
        if cost := instructions_per_product(inspected(build).assembly):
            figures[LOOP_FIGURE] = cost
    opcodes = [name for name in ("HGMMA", "UTCHMMA", "HMMA", "v_mfma") if needs.count(name)]
    return dataclasses.replace(
        blank,
        case=f"{blank.case}, {kernel}",
        outcome="failed" if failures else "passed",
        reason="",
        cases=1,
        failures=tuple(failures),
        resources=Resources(
            needs.registers, needs.spilled_bytes, needs.shared_memory, needs.tensor_core_instructions, "+".join(opcodes)
        ),
        figures=figures,
        notes={"plan": plan_text(build.plan), "variant": build.variant[:12]},
    )
