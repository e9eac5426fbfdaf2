"""TMA: bulk copies of tiles, and descriptors that a kernel makes itself."""

import dataclasses
from functools import partial

import numpy as np

from rudnn_conformance._devices.emulator import tensor_maps
from rudnn_conformance._devices.emulator.decoding import Instruction, decodes, items_of
from rudnn_conformance._devices.emulator.errors import KernelFaultError
from rudnn_conformance._devices.emulator.global_memory import GlobalMemory
from rudnn_conformance._devices.emulator.instructions.atomics import OPERATIONS, Update, update_of
from rudnn_conformance._devices.emulator.instructions.barriers import mbarrier_at
from rudnn_conformance._devices.emulator.ordering import Access
from rudnn_conformance._devices.emulator.shared_memory import swizzled
from rudnn_conformance._devices.emulator.strand import Step, Strand
from rudnn_conformance._devices.emulator.synchronisers import InFlight
from rudnn_conformance._devices.emulator.tensor_maps import Box, TensorMap

_CHUNKS_OF_MAP = np.arange(0, tensor_maps.SIZE, 16)


@dataclasses.dataclass
class _Tile:
    """What one lane asks to have copied."""

    warp: int
    map: TensorMap
    box: Box
    chunks: np.ndarray  # the shared address of each 16 bytes


@decodes("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _copy_tiles(instruction: Instruction) -> Step:
    instruction.ignore("[1-5]d|tile")
    if instruction.option("L2::cache_hint"):
        instruction.operands.pop()
    loads = instruction.require("shared", "global") == "shared"
    instruction.require("global" if loads else "shared")
    instruction.require("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    operation = instruction.require(*OPERATIONS) if "reduce" in instruction.name else ""
    in_shared, in_global = instruction.operands[:2] if loads else instruction.operands[1::-1]
    descriptor, corner = items_of(in_global)
    start, map_address = instruction.address(in_shared), instruction.address(descriptor)
    coordinates = [instruction.source(item, "s32") for item in items_of(corner)]
    barrier = instruction.address(instruction.operands[2]) if loads else None

    def step(strand: Strand) -> None:
        for lane in strand.lanes:  # each issues a copy of its own
            data = strand.program.memory.load(map_address(strand)[lane : lane + 1], tensor_maps.SIZE, 64)
            tensor_map, first = tensor_maps.read_tensor_map(data.tobytes()), int(start(strand)[lane])
            if first % 128:
                message = "misaligned address: a bulk copy's tile needs a multiple of 128 bytes"
                raise KernelFaultError("address", message)
            at = [int(read(strand)[lane]) for read in coordinates]
            if not loads and min(at) < 0:
                raise KernelFaultError("address", f"TMA cannot store a tile at the negative offset {at[::-1]}")
            box = tensor_map.locate(at)
            chunks = swizzled(np.arange(first, first + len(box.inside) * tensor_map.row_bytes, 16), tensor_map.swizzle)
            tile = _Tile(int(strand.group.warp_of[lane]), tensor_map, box, chunks)
            if barrier:
                _load(strand, instruction, tile, int(barrier(strand)[lane]))
            else:
                _store(strand, instruction, tile, update_of(operation, tensor_map.kind) if operation else None)

    return step


def _load(strand: Strand, instruction: Instruction, tile: _Tile, barrier_address: int) -> None:
    program, box = strand.program, tile.box
    rows = np.full((len(box.inside), tile.map.row_bytes), 0xFF if tile.map.fills_with_nan else 0, np.uint8)
    if len(box.addresses):
        rows[box.inside, box.columns] = program.memory.load(box.addresses, box.columns.stop - box.columns.start, 16)
    barrier = mbarrier_at(strand, instruction, barrier_address, (tile.warp,))
    agent = program.ordering.queue_of_barrier(barrier_address)
    program.shared.store(Access(instruction.statement, (tile.warp,), None, agent), tile.chunks, rows.reshape(-1, 16))
    barrier.in_flight.append(InFlight(agent, program.ordering.now, size=rows.size))


def _store(strand: Strand, instruction: Instruction, tile: _Tile, update: Update | None) -> None:
    program, box = strand.program, tile.box
    agent = program.ordering.first_store_queue + tile.warp
    chunks = program.shared.load(Access(instruction.statement, (tile.warp,), None, agent), tile.chunks, 16)
    if len(box.addresses):
        rows = np.ascontiguousarray(chunks.reshape(len(box.inside), -1)[box.inside, box.columns])
        program.memory.check(box.addresses, rows.shape[1], 16, "store")
        program.synchronisers.queues[agent].add(partial(_land, program.memory, box.addresses, rows, update))


def _land(memory: GlobalMemory, addresses: np.ndarray, rows: np.ndarray, update: Update | None) -> None:
    if update:
        rows = update(memory.load(addresses, rows.shape[1], 16, atomic=True), rows)
    memory.store(addresses, rows, 16, atomic=bool(update))


@decodes("tensormap.replace.tile")
def _set_field(instruction: Instruction) -> Step:
    instruction.require("shared")
    instruction.require("b1024")
    assert tensor_maps.FIELDS.fields is not None
    dtype, offset, *_ = tensor_maps.FIELDS.fields[instruction.require(*tensor_maps.FIELDS.fields)]
    place, *axis, value = instruction.operands
    offset += dtype.base.itemsize * sum(map(instruction.constant, axis))
    address, read = instruction.address(place), instruction.source(value, instruction.kind)

    def step(strand: Strand) -> None:
        rows = read(strand)[strand.lanes, None].astype(dtype.base).view(np.uint8)
        strand.program.shared.store(strand.access(instruction.statement), address(strand)[strand.lanes] + offset, rows)

    return step


@decodes("tensormap.cp_fenceproxy.global.shared")
def _publish(instruction: Instruction) -> Step:
    instruction.ignore("tensormap::generic|release|gpu|cta|sys|sync|aligned")
    target, origin = (instruction.uniform(instruction.address(operand)) for operand in instruction.operands[:2])

    def step(strand: Strand) -> None:
        access = strand.access(instruction.statement, strand.lanes[:1].repeat(len(_CHUNKS_OF_MAP)))
        data = strand.program.shared.load(access, origin(strand) + _CHUNKS_OF_MAP, 16)
        strand.program.memory.store(np.array([target(strand)]), data.reshape(1, -1))

    return step
