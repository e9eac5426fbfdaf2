"""Branches, calls, and instructions that change nothing here."""

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, decodes, items_of
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError
from rudnn_conformance._devices.emulator.strand import LANES, Exit, Fork, Outcome, Step, Strand

_NOWHERE = np.full(LANES, -1)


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
    return lambda strand: _jump(strand, table[np.where(strand.active, read(strand), 0)])


def _jump(strand: Strand, targets: np.ndarray) -> Outcome:
    taken = np.unique(targets[strand.lanes]).tolist()
    return Fork([(strand.part(strand.active & (targets == target)), target) for target in taken])


@decodes("ret", "exit")
def _end(instruction: Instruction) -> Step:
    instruction.option("uni")
    function = instruction.statement.scope.function
    if instruction.name == "exit" or not function:
        return lambda _: Exit()
    return lambda strand: _jump(strand, strand.registers[f"return from {function}"])


@decodes("trap")
def _trap(_: Instruction) -> Step:
    def step(_: Strand) -> None:
        raise KernelFaultError("assertion", "the kernel traps")

    return step


@decodes("call")
def _call(instruction: Instruction) -> Step:
    instruction.option("uni")
    function = next(operand for operand in instruction.operands if not operand.startswith("("))
    at, slots = instruction.operands.index(function), instruction.entry.local_names
    results, arguments = (
        [slots[name] for operand in operands for name in items_of(operand)]
        for operands in (instruction.operands[:at], instruction.operands[at + 1 :])
    )
    if function == "vprintf":
        return lambda _: None
    if function == "__assertfail":
        return lambda strand: _fail(strand, arguments[0])
    if function not in instruction.entry.functions:
        raise NotEmulatedError(f"calls of `{function}`, which the PTX does not define")
    start, parameters = instruction.entry.functions[function]
    here = next(number for number, one in enumerate(instruction.entry.statements) if one is instruction.statement)
    if function == instruction.statement.scope.function:
        raise NotEmulatedError(f"recursive calls of `{function}`")
    link = f"return from {function}"

    def step(strand: Strand) -> Outcome:
        """A function returns to its call, which then takes the result."""
        back = strand.registers.get(link, _NOWHERE)
        returned = strand.active & (back == here)
        if returned.any():
            for result in results:
                _pass(strand.part(returned), slots["func_retval0"], result)
            strand.registers[link] = np.where(returned, -1, back)
            return _jump(strand, np.where(returned, here + 1, here))
        for argument, parameter in zip(arguments, parameters, strict=True):
            _pass(strand, argument, slots[parameter])
        strand.registers[link] = np.where(strand.active, here, back)
        return start

    return step


def _pass(strand: Strand, origin: range, target: range) -> None:
    local, size = strand.group.local, min(len(origin), len(target))
    local[strand.lanes, target.start : target.start + size] = local[strand.lanes, origin.start : origin.start + size]


def _fail(strand: Strand, message: range) -> None:
    address = int.from_bytes(strand.group.local[strand.lanes[0], message[:8]].tobytes(), "little")
    raise KernelFaultError("assertion", f"a device assertion fails: {strand.program.memory.text_at(address)}")


@decodes("setmaxnreg", "prefetch", "nanosleep", "griddepcontrol", "membar", "fence", "cp.async.bulk.prefetch")
def _nothing(instruction: Instruction) -> Step:
    """Launches and programs run one after another, and global memory has no caches."""
    instruction.ignore(".*")
    return lambda _: None
