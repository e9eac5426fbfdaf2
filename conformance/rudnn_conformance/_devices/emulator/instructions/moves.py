"""mov: copying, packing and unpacking registers."""

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, bytes_of, decodes, dtype_of, items_of
from rudnn_conformance._devices.emulator.products import HalfOfPromise, Promise, register_names
from rudnn_conformance._devices.emulator.strand import LANES, Step, Strand


@decodes("mov")
def _move(instruction: Instruction) -> Step:
    targets, origins = map(items_of, instruction.operands)
    if len(targets) == len(origins) == 1:
        return _copy(instruction, targets[0], origins[0])
    part = f"b{8 * bytes_of(instruction.kind) // max(len(targets), len(origins))}"
    return _pack(instruction, part) if len(origins) > 1 else _unpack(instruction, part)


def _pack(instruction: Instruction, part: str) -> Step:
    target, origin = instruction.operands
    write, names = instruction.destination(target, instruction.kind), register_names(instruction, origin)
    reads = [instruction.source(item, part) for item in items_of(origin)]
    joins_halves, (result,) = instruction.kind == "b32", register_names(instruction, target)

    def step(strand: Strand) -> None:
        low, high = strand.registers.get(names[0]), strand.registers.get(names[1])
        if joins_halves and strand.whole and (promise := HalfOfPromise.joined(low, high)):
            strand.registers[result] = promise
            return
        packed = np.empty((LANES, len(reads)), dtype_of(part))
        for column, read in enumerate(reads):
            packed[:, column] = read(strand)
        write(strand, packed.ravel())

    return step


def _unpack(instruction: Instruction, part: str) -> Step:
    target, origin = instruction.operands
    read, (source,) = instruction.source(origin, instruction.kind), register_names(instruction, origin)
    writes = [instruction.destination(item, part) for item in items_of(target)]
    names = register_names(instruction, target)
    splits_halves = (part, len(names)) == ("b16", 2)

    def step(strand: Strand) -> None:
        if splits_halves and strand.whole and isinstance(promise := strand.registers.get(source), Promise):
            strand.registers.update({name: HalfOfPromise(promise, half) for half, name in enumerate(names)})
            return
        parts = read(strand).view(dtype_of(part))
        for column, write in enumerate(writes):
            write(strand, parts[column :: len(writes)].copy())

    return step


def _copy(instruction: Instruction, target: str, origin: str) -> Step:
    write, read = instruction.destination(target, instruction.kind), instruction.source(origin, instruction.kind)
    to, of = instruction.register(target), instruction.register(origin)
    if to is None or of is None or to[1] != of[1]:
        return lambda strand: write(strand, read(strand))

    def rename(strand: Strand) -> None:
        # LLVM copies the accumulators of a product in flight, and ptxas removes those copies: they are no use of it.
        if strand.whole and of[0] in strand.registers:
            strand.registers[to[0]] = strand.registers[of[0]]
        else:
            write(strand, read(strand))

    return rename
