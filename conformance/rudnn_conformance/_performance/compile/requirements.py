"""What the compiled kernels of one call must be like."""

import re
from collections.abc import Iterator, Sequence

from rudnn.runtime import Build
from rudnn_conformance._performance.compile.hazards import overwrites_in_flight
from rudnn_conformance._performance.compile.sass import exponentials_beside_products, product_loops
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance.history import Failure

WIDE_LOAD = r"UTMALDG|LDG(STS)?\..*128"
_NARROW_LOAD = re.compile(r"LDG\..*[US]16")
_RESCALE_FACTORS = 2  # exponentials of a thread that may come late: one for each of its rows


def faults_of(builds: Sequence[Build], held_as: Workload | None, may_spill: bool = True) -> list[list[Failure]]:
    """By build. All must fit and be safe; those that are held as a benchmark on Hopper must also be built for speed."""
    faults = [[*_misfit(build), *hazards_of(build)] for build in builds]
    for build, found in zip(builds, faults, strict=True):
        if build.resources.spilled_bytes and (held_as or is_specialised(build) or not may_spill):
            found.append(Failure("spills", f"spills {build.resources.spilled_bytes} bytes a thread"))
        if build.resources.serialised and (held_as or is_specialised(build)):
            found.append(Failure("tensor cores", "waits for each HGMMA before it starts the next"))
        found += _slow_loads(build, held_as) if held_as else ()
        found += _lost_overlap(build) if is_specialised(build) else ()
    if held_as is None:
        return faults
    needs = [build.resources for build in builds]
    if held_as.allows_wide_loads and not any(each.count(WIDE_LOAD) for each in needs):
        faults[0].append(Failure("loads", "no kernel of the call has 16-byte or descriptor loads"))
    if held_as.flops is not None and held_as.fills_warp_groups:
        if not any(each.count("HGMMA") for each in needs):
            faults[0].append(Failure("tensor cores", "no kernel of the call has HGMMA"))
        older = [position for position, each in enumerate(needs) if each.count("HMMA")]
        for position in older if len(older) > held_as.thin_products else ():
            faults[position].append(Failure("tensor cores", "uses HMMA where the product is large enough for HGMMA"))
    return faults


def is_specialised(build: Build) -> bool:
    """Whether it is the Hopper kernel. Other kernels ignore a plan's `warp_groups`."""
    return build.kernel == "attention_forward_hopper"


def hazards_of(build: Build) -> list[Failure]:
    found = overwrites_in_flight(build.assembly) if build.target.name == "sm_90" else []  # no other has wgmma
    if not found:
        return []
    more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    return [Failure("registers in flight", f"{build.kernel} is miscompiled: {found[0]}, which is in flight{more}")]


def _misfit(build: Build) -> Iterator[Failure]:
    if not build.resources.fits:
        needed = f"{build.resources.shared_memory:,} bytes of shared memory, of {build.target.shared_memory:,}"
        yield Failure("fit", f"does not fit {build.target.name}: it needs {needed}")


def _lost_overlap(build: Build) -> Iterator[Failure]:
    """ptxas may move the wait for P·V above the softmax. The result is the same, and the tensor cores idle."""
    for beside, total in exponentials_beside_products(build.assembly) or [(0, 0)]:
        if beside < max(total - _RESCALE_FACTORS, 1):
            yield Failure("overlap", f"only {beside} of a loop's {total} exponentials lie between its two waits")
            return


def _slow_loads(build: Build, workload: Workload) -> Iterator[Failure]:
    needs = build.resources
    if workload.allows_wide_loads and needs.tensor_core_instructions:
        if not needs.count(WIDE_LOAD):
            yield Failure("loads", "has neither 16-byte nor descriptor loads")
        opcodes = [opcode for loop in product_loops(build.assembly) for opcode in loop.elements()]
        if narrow := sum(bool(_NARROW_LOAD.match(opcode)) for opcode in opcodes):
            yield Failure("loads", f"has {narrow} two-byte loads in its inner loops")
