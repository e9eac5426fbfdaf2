"""Exchanges between the lanes of a warp."""

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, by_whole_warps, decodes
from rudnn_conformance._devices.emulator.instructions.atomics import OPERATIONS
from rudnn_conformance._devices.emulator.strand import FIRST_OF_WARP, LANE, Step, Strand


def _for_whole_warps(instruction: Instruction, step: Step) -> Step:
    """Takes the last operand, which says which lanes take part."""
    members, together = instruction.source(instruction.operands[-1], "s32"), by_whole_warps(step)
    if not instruction.register(instruction.operands[-1]):
        return together if instruction.constant(instruction.operands[-1]) % 2**32 == 2**32 - 1 else instruction.refuse()
    return lambda strand: together(strand) if (members(strand)[strand.lanes] == -1).all() else instruction.refuse()


@decodes("bar.warp.sync")
def _synchronise(instruction: Instruction) -> Step:
    return _for_whole_warps(instruction, lambda _: None)


@decodes("shfl.sync")
def _shuffle(instruction: Instruction) -> Step:
    mode = instruction.require("up", "down", "bfly", "idx")
    target, _, flag = instruction.operands[0].partition("|")
    write, write_flag = instruction.destination(target.strip(), "b32"), instruction.destination(flag or "_", "pred")
    value, offset, limits = (instruction.source(operand, "s32") for operand in instruction.operands[1:4])

    def sources(strand: Strand) -> tuple[np.ndarray, np.ndarray]:
        by, segment = offset(strand) & 31, limits(strand) >> 8 & 31
        first = LANE & segment
        last = first | limits(strand) & 31 & ~segment
        lane = {"up": LANE - by, "down": LANE + by, "bfly": LANE ^ by, "idx": first | by & ~segment}[mode]
        valid = lane >= last if mode == "up" else lane <= last
        return FIRST_OF_WARP + np.where(valid, lane, LANE), valid

    fixed: list[tuple[np.ndarray, np.ndarray]] = []
    is_fixed = not any(map(instruction.register, instruction.operands[2:4]))

    def step(strand: Strand) -> None:
        if is_fixed and not fixed:
            fixed.append(sources(strand))
        lanes, valid = fixed[0] if is_fixed else sources(strand)
        write(strand, value(strand).take(lanes))
        write_flag(strand, valid)

    return _for_whole_warps(instruction, step)


@decodes("redux.sync")
def _reduce(instruction: Instruction) -> Step:
    kind = instruction.kind
    operation = OPERATIONS[instruction.require("add", "min", "max", "and", "or", "xor")]
    if kind == "f32":
        instruction.refuse()
    write = instruction.destination(instruction.operands[0], kind)
    read = instruction.source(instruction.operands[1], kind)

    def step(strand: Strand) -> None:
        values = read(strand).reshape(4, 32)
        write(strand, operation.reduce(values, 1, values.dtype).repeat(32))  # type: ignore[attr-defined]

    return _for_whole_warps(instruction, step)


@decodes("vote.sync")
def _vote(instruction: Instruction) -> Step:
    mode = instruction.require("ballot", "any", "all", "uni")
    write = instruction.destination(instruction.operands[0], instruction.kind)
    read = instruction.source(instruction.operands[1], "pred")

    def step(strand: Strand) -> None:
        ayes, everyone = _as_bits(read(strand) & strand.active), _as_bits(strand.active)
        results = {"ballot": ayes, "any": ayes != 0, "all": ayes == everyone, "uni": (ayes == 0) | (ayes == everyone)}
        write(strand, results[mode].repeat(32))

    return _for_whole_warps(instruction, step)


@decodes("elect.sync")
def _elect(instruction: Instruction) -> Step:
    target, flag = (part.strip() for part in instruction.operands[0].split("|"))
    write, write_flag = instruction.destination(target, "b32"), instruction.destination(flag, "pred")

    def step(strand: Strand) -> None:
        leader = strand.active.reshape(4, 32).argmax(1).astype(np.uint32).repeat(32)
        write(strand, leader)
        write_flag(strand, leader == LANE)

    return _for_whole_warps(instruction, step)


def _as_bits(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, bitorder="little").view(np.uint32)
