"""Atomic updates. Lanes that name one address take their turns in order."""

from collections.abc import Callable

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, bytes_of, decodes, dtype_of, items_of
from rudnn_conformance._devices.emulator.formats import format_of, sum_to_odd
from rudnn_conformance._devices.emulator.instructions.memory import polled, reader_of_rows, space_of, writer_of_rows
from rudnn_conformance._devices.emulator.strand import Outcome, Step, Strand

Update = Callable[..., np.ndarray]

OPERATIONS: dict[str, Update] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: np.choose(old == expected, [old, new]),
}


def update_of(operation: str, kind: str, *, flushes: bool = False) -> Update:
    """From the rows of bytes in memory and those of the operands, to the rows to store."""
    function, floating = OPERATIONS[operation], format_of(kind)
    if not floating:
        return lambda *rows: function(*(one.view(dtype_of(kind)) for one in rows)).view(np.uint8)
    if operation == "add" and floating.bits < 64:
        function = sum_to_odd
    flush = floating.flush if flushes else np.asarray

    def update(*rows: np.ndarray) -> np.ndarray:
        values = [flush(floating.decode(one.view(floating.raw))).astype(np.float64) for one in rows]
        return floating.encode(flush(function(*values))).view(np.uint8)

    return update


@decodes("atom", "red")
def _atomic(instruction: Instruction) -> Step:
    space, statement, kind = space_of(instruction), instruction.statement, instruction.kind
    instruction.option("noftz")
    operation = instruction.require(*OPERATIONS)
    update = update_of(operation, kind, flushes=(operation, kind, space) == ("add", "f32", "global"))
    write = writer_of_rows(instruction, instruction.operands.pop(0)) if instruction.name == "atom" else None
    place, *operands = instruction.operands
    address, reads = instruction.address(place), [reader_of_rows(instruction, operand) for operand in operands]
    size = len(items_of(operands[0])) * bytes_of(kind)

    def step(strand: Strand) -> Outcome:
        memory, shared, addresses = strand.program.memory, strand.program.shared, address(strand).take(strand.lanes)
        given, before = [read(strand) for read in reads], np.empty((len(addresses), size), np.uint8)
        waiting, changed = np.arange(len(addresses)), False
        while len(waiting):
            first = np.unique(addresses[waiting], return_index=True)[1]
            turn, waiting = waiting[first], np.delete(waiting, first)
            access, at = strand.access(statement, strand.lanes[turn], atomic=True), addresses[turn]
            old = shared.load(access, at, size) if space == "shared" else memory.load(at, size, atomic=True)
            new = update(old, *(rows[turn] for rows in given))
            if space == "global":
                memory.store(at, new, atomic=True)
            else:
                shared.store(access, at, new)
            before[turn], changed = old, changed or not np.array_equal(old, new)
        if write:
            write(strand, before)
        return polled(strand, addresses, before) if write and not changed and operation != "add" else None

    return step
