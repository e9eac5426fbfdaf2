"""Barriers between warps, mbarriers, and the fence between threads and asynchronous work."""

from collections.abc import Iterator

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, Reader, decodes
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError
from rudnn_conformance._devices.emulator.ordering import Access
from rudnn_conformance._devices.emulator.strand import LANES, Outcome, Step, Strand, Wait
from rudnn_conformance._devices.emulator.synchronisers import InFlight, MBarrier

_DEFAULT_ORDERINGS = r"shared|release|acquire|cta|cluster"


@decodes("bar", "barrier")
def _barrier(instruction: Instruction) -> Step:
    instruction.ignore("cta|aligned")
    waits = instruction.require("sync", "arrive") == "sync"
    number, *count = (instruction.uniform(instruction.source(operand, "u32")) for operand in instruction.operands)

    def step(strand: Strand) -> Outcome:
        program, which = strand.program, number(strand)
        rounds, expected = program.synchronisers.rounds, count[0](strand) if count else None
        this = rounds[which]
        this.arrived += len(strand.lanes)
        if expected and this.arrived > expected:  # which of them meet would depend on timing
            raise NotEmulatedError(f"{this.arrived} threads at once at a barrier for {expected}")
        program.ordering.release(strand.warps, this.clock)

        def has_completed() -> bool:
            if not this.complete and this.arrived >= (expected or program.threads):
                this.complete = True
                del rounds[which]
            return this.complete

        def is_over() -> bool:
            if has_completed():
                program.ordering.acquire(strand.warps, this.clock)
            return this.complete

        has_completed()
        return Wait(f"barrier {which}", is_over) if waits else None

    return step


@decodes("fence.proxy.async")
def _proxy_fence(instruction: Instruction) -> Step:
    covers_shared = instruction.option("shared", "global") != "global"

    def step(strand: Strand) -> None:
        ordering = strand.program.ordering
        if covers_shared:
            ordering.fenced_at[list(strand.warps)] = ordering.now

    return step


def mbarrier_at(strand: Strand, instruction: Instruction, address: int, warps: tuple[int, ...]) -> MBarrier:
    program = strand.program
    program.shared.require_written(Access(instruction.statement, warps, None), np.array([address]), 8)
    if address not in program.synchronisers.mbarriers:
        raise KernelFaultError("race", "an mbarrier is used before it is initialised, or after it was invalidated")
    return program.synchronisers.mbarriers[address]


def _each_warp(strand: Strand, address: Reader) -> Iterator[tuple[int, int, np.ndarray]]:
    """(warp, address, lanes) for each mbarrier that a warp names."""
    keys = address(strand).take(strand.lanes) * LANES + strand.group.warp_of.take(strand.lanes)
    for key in sorted(set(keys.tolist())):
        yield key % LANES, key // LANES, strand.lanes[keys == key]


@decodes("mbarrier.init", "mbarrier.inval")
def _initialise(instruction: Instruction) -> Step:
    instruction.require("shared")
    address = instruction.address(instruction.operands[0])
    count = instruction.source(instruction.operands[1], "u32") if instruction.name == "mbarrier.init" else None

    def step(strand: Strand) -> None:
        program = strand.program
        for warp, at, lanes in _each_warp(strand, address):
            if count:
                access = Access(instruction.statement, (warp,), np.array([warp]))
                program.shared.store(access, np.array([at]), np.zeros((1, 8), np.uint8))
                program.synchronisers.mbarriers[at] = MBarrier(int(count(strand)[lanes[0]]), program.ordering)
            else:
                program.synchronisers.mbarriers.pop(at, None)

    return step


@decodes("mbarrier.arrive", "mbarrier.expect_tx")
def _arrive(instruction: Instruction) -> Step:
    instruction.ignore(_DEFAULT_ORDERINGS)
    arrives = instruction.name == "mbarrier.arrive"
    if arrives and instruction.operands.pop(0) != "_":  # the state that a wait without a parity needs
        instruction.refuse()
    expects = not arrives or instruction.option("expect_tx")
    address, amount = instruction.address(instruction.operands[0]), [*instruction.operands, "1"][1]
    read = instruction.source(amount, "u32")

    def step(strand: Strand) -> None:
        for warp, at, lanes in _each_warp(strand, address):
            total, barrier = int(read(strand)[lanes].sum()), mbarrier_at(strand, instruction, at, (warp,))
            barrier.arrive((warp,), len(lanes) * arrives if expects else total, total if expects else 0)

    return step


@decodes("cp.async.mbarrier.arrive")
def _arrive_after_copies(instruction: Instruction) -> Step:
    instruction.option("shared")
    adds_to_count, address = not instruction.option("noinc"), instruction.address(instruction.operands[0])

    def step(strand: Strand) -> None:
        ordering = strand.program.ordering
        for warp, at, lanes in _each_warp(strand, address):
            barrier = mbarrier_at(strand, instruction, at, (warp,))
            barrier.missing += len(lanes) * adds_to_count
            barrier.in_flight.append(InFlight(ordering.first_copy_queue + warp, ordering.now, arrivals=len(lanes)))

    return step


@decodes("mbarrier.try_wait.parity")
def _wait(instruction: Instruction) -> Step:
    """It may wait for as long as it likes before it answers, and here it waits until the answer is yes."""
    instruction.ignore(_DEFAULT_ORDERINGS)
    write, yes = instruction.destination(instruction.operands[0], "pred"), np.ones(LANES, bool)
    address = instruction.uniform(instruction.address(instruction.operands[1]))
    parity = instruction.uniform(instruction.source(instruction.operands[2], "u32"))

    def step(strand: Strand) -> Outcome:
        barrier, awaited = mbarrier_at(strand, instruction, address(strand), strand.warps), parity(strand) & 1
        write(strand, yes)
        return Wait("an mbarrier", lambda: barrier.has_passed(awaited, strand.warps))

    return step
