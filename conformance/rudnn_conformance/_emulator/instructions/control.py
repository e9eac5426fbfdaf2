"""Branches, calls, and instructions that change nothing here."""

import numpy as np

from rudnn_conformance._emulator.decoding import Instruction, decodes, items_of
from rudnn_conformance._emulator.errors import KernelFaultError, NotEmulatedError
from rudnn_conformance._emulator.strand import Exit, Fork, Outcome, Step, Strand


@decodes("bra")
def _branch(instruction: Instruction) -> Step:
    instruction.option("uni")
    target = instruction.statement.scope.label(instruction.operands[0])
    return lambda _: target


@decodes("brx.idx")
def _branch_by_table(instruction: Instruction) -> Step:
    instruction.option("uni")
    scope, read = instruction.statement.scope, instruction.source(instruction.operands[0], "u32")
    table = np.array([scope.label(name) for name in scope.branch_tables[instruction.operands[1]]])

    def step(strand: Strand) -> Outcome:
        targets = table[np.where(strand.active, read(strand), 0)]
        taken = np.unique(targets[strand.lanes]).tolist()
        return Fork([(strand.part(strand.active & (targets == target)), target) for target in taken])

    return step


@decodes("ret", "exit")
def _end(instruction: Instruction) -> Step:
    instruction.option("uni")
    return lambda _: Exit()


@decodes("trap")
def _trap(_: Instruction) -> Step:
    def step(_: Strand) -> None:
        raise KernelFaultError("assertion", "the kernel traps")

    return step


@decodes("call")
def _call(instruction: Instruction) -> Step:
    instruction.option("uni")
    function = next(operand for operand in instruction.operands if not operand.startswith("("))
    if function == "vprintf":
        return lambda _: None
    if function != "__assertfail":
        raise NotEmulatedError(f"calls of a function that is not inlined (`{function}`)")
    message = instruction.source(items_of(instruction.operands[-1])[0], "u64")

    def fail(strand: Strand) -> None:
        text = strand.program.memory.text_at(int(message(strand)[strand.lanes[0]]))
        raise KernelFaultError("assertion", f"a device assertion fails: {text}")

    return fail


@decodes("setmaxnreg", "prefetch", "nanosleep", "griddepcontrol", "membar", "fence", "cp.async.bulk.prefetch")
def _nothing(instruction: Instruction) -> Step:
    """Launches and programs run one after another, and global memory has no caches."""
    instruction.ignore(".*")
    return lambda _: None
