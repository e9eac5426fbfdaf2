"""cp.async, and the groups in which asynchronous copies are committed and waited for."""

import dataclasses

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, decodes
from rudnn_conformance._devices.emulator.instructions.memory import HINTS
from rudnn_conformance._devices.emulator.strand import Step, Strand


@decodes("cp.async.ca", "cp.async.cg")
def _copy(instruction: Instruction) -> Step:
    instruction.require("shared")
    instruction.require("global")
    if instruction.option("L2::cache_hint"):
        instruction.operands.pop()
    instruction.ignore(HINTS)
    target, origin = map(instruction.address, instruction.operands[:2])
    size, statement = instruction.constant(instruction.operands[2]), instruction.statement
    if (register := instruction.register(instruction.operands[-1])) and register[1] == 1:
        instruction.refuse()
    real_size = instruction.source(instruction.operands[-1], "u32")  # the rest is filled with zeros

    def step(strand: Strand) -> None:
        program, sizes = strand.program, real_size(strand).take(strand.lanes)
        origins, rows = origin(strand).take(strand.lanes), np.zeros((len(sizes), size), np.uint8)
        for count in set(sizes.tolist()) - {0}:
            rows[sizes == count, :count] = program.memory.load(origins[sizes == count], count, size)
        access = strand.access(statement)
        queues = program.ordering.first_copy_queue + strand.group.warp_of.take(strand.lanes)
        program.shared.store(dataclasses.replace(access, agent=queues), target(strand).take(strand.lanes), rows)

    return step


@decodes(
    *(f"cp.async.{verb}" for verb in ("commit_group", "wait_group", "wait_all")),
    *(f"cp.async.bulk.{verb}" for verb in ("commit_group", "wait_group")),
)
def _commit_or_wait(instruction: Instruction) -> Step:
    bulk, verb = "bulk" in instruction.name, instruction.name.rpartition(".")[2]
    only_reads = instruction.option("read")  # then a store may still be on its way to global memory
    remaining = instruction.constant(instruction.operands[0]) if instruction.operands else 0

    def step(strand: Strand) -> None:
        ordering = strand.program.ordering
        for warp in strand.warps:
            agent = (ordering.first_store_queue if bulk else ordering.first_copy_queue) + warp
            queue = strand.program.synchronisers.queues[agent]
            if verb != "wait_group":
                queue.commits.append(ordering.now)
            if verb != "commit_group":
                ordering.learn(warp, agent, queue.done_by(remaining))
                if not only_reads:
                    queue.take_effect(remaining)

    return step
