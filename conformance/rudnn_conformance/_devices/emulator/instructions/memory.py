"""Loads and stores."""

from collections.abc import Callable

import numpy as np

from rudnn_conformance._devices.emulator.decoding import Instruction, by_whole_warps, bytes_of, decodes, items_of
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError
from rudnn_conformance._devices.emulator.strand import LANE, LANES, Outcome, Step, Strand, Wait

HINTS = r"ca|cg|cs|lu|cv|wb|wt|nc|L[12]::.*|v[248]"
ORDERINGS = r"weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|cluster"
LOCAL_WINDOW = 1 << 50  # the generic address of a thread's own memory: above real addresses, below a tensor's tag
_MOST_POLLS = 2000


def space_of(instruction: Instruction, *others: str) -> str:
    """A generic address is a global one or in the local window, since cvta is not emulated for shared memory."""
    space = instruction.option("global", "shared", *others) or "global"
    if instruction.option("L2::cache_hint"):
        instruction.operands.pop()
    instruction.ignore(f"{HINTS}|{ORDERINGS}")
    return "global" if space == "const" else space


def reader_of_rows(instruction: Instruction, operand: str) -> Callable[[Strand], np.ndarray]:
    """The bytes of a value or a vector, one row for each active lane."""
    raw = f"b{8 * bytes_of(instruction.kind)}"
    reads = [instruction.source(item, raw) for item in items_of(operand)]
    return lambda strand: np.array([read(strand) for read in reads]).T.take(strand.lanes, 0).view(np.uint8)


def writer_of_rows(instruction: Instruction, operand: str) -> Callable[[Strand, np.ndarray], None]:
    writes = [instruction.destination(item, instruction.kind) for item in items_of(operand)]
    raw = np.dtype(f"u{bytes_of(instruction.kind)}")

    def write_all(strand: Strand, rows: np.ndarray) -> None:
        columns = np.empty((len(writes), LANES), raw)
        columns[:, slice(None) if len(rows) == LANES else strand.lanes] = rows.view(raw).T
        for write, column in zip(writes, columns, strict=True):
            write(strand, column)

    return write_all


def polled(strand: Strand, addresses: np.ndarray, rows: np.ndarray) -> Outcome:
    """After a read that may be part of a spin lock, let the other warp groups run."""
    program, seen = strand.program, addresses.tobytes() + rows.tobytes()
    program.polls, program.last_polled = program.polls + 1 if seen == program.last_polled else 0, seen
    if program.polls > _MOST_POLLS:
        raise NotEmulatedError("a program that waits for a later one: programs run one after another")
    return Wait("its turn", lambda: True)


@decodes("ld", "ldu")
def _load(instruction: Instruction) -> Step:
    polls = not {"volatile", "relaxed", "acquire"}.isdisjoint(instruction.modifiers)
    space, statement = space_of(instruction, "param", "local", "const"), instruction.statement
    target, origin = instruction.operands
    size, write = len(items_of(target)) * bytes_of(instruction.kind), writer_of_rows(instruction, target)
    if space == "param" and instruction.split_address(origin)[0] in instruction.entry.parameters:
        return _load_parameter(instruction, size, write)
    address = instruction.address(origin)

    def step(strand: Strand) -> Outcome:
        addresses = address(strand).take(strand.lanes)
        if space == "global" and not _is_local(addresses):
            rows = strand.program.memory.load(addresses, size, atomic=polls)
        elif space == "shared":
            rows = strand.program.shared.load(strand.access(statement), addresses, size)
        else:
            rows = strand.group.local[_local_bytes(strand, addresses, size)]
        write(strand, rows)
        return polled(strand, addresses, rows) if polls else None

    return step


def _load_parameter(instruction: Instruction, size: int, write: Callable[[Strand, np.ndarray], None]) -> Step:
    name, offset = instruction.split_address(instruction.operands[1])

    def step(strand: Strand) -> None:
        value = strand.program.launch.parameters[name][offset : offset + size]
        write(strand, np.frombuffer(value * len(strand.lanes), np.uint8).reshape(-1, size))

    return step


@decodes("st")
def _store(instruction: Instruction) -> Step:
    space, statement = space_of(instruction, "param", "local"), instruction.statement
    target, origin = instruction.operands
    address, read = instruction.address(target), reader_of_rows(instruction, origin)

    def step(strand: Strand) -> None:
        addresses, rows = address(strand).take(strand.lanes), read(strand)
        if space == "global" and not _is_local(addresses):
            strand.program.memory.store(addresses, rows)
        elif space == "shared":
            strand.program.shared.store(strand.access(statement), addresses, rows)
        else:
            strand.group.local[_local_bytes(strand, addresses, rows.shape[1])] = rows

    return step


def _is_local(addresses: np.ndarray) -> bool:
    return 0 <= int(addresses[0]) - LOCAL_WINDOW < 2**32


def _local_bytes(strand: Strand, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    addresses = addresses - LOCAL_WINDOW * _is_local(addresses)
    if addresses.min() < 0 or addresses.max() + size > strand.group.local.shape[1]:
        raise KernelFaultError("address", "out-of-bounds access to a thread's local memory")
    return strand.lanes[:, None], addresses[:, None] + np.arange(size)


@decodes("createpolicy")
def _cache_policy(instruction: Instruction) -> Step:
    instruction.ignore(".*")
    write, nothing = instruction.destination(instruction.operands[0], "b64"), np.zeros(LANES, np.uint64)
    return lambda strand: write(strand, nothing)


@decodes("ldmatrix", "stmatrix")
def _move_matrices(instruction: Instruction) -> Step:
    """Lane 8i + r of a warp gives the address of row r of matrix i. Lane 4r + c holds pair c of row r."""
    for word in ("sync", "aligned", "m8n8", "shared"):
        instruction.require(word)
    count, transposed = int(instruction.require("x1", "x2", "x4")[1:]), instruction.option("trans")
    loads, statement = instruction.name == "ldmatrix", instruction.statement
    registers, place = instruction.operands if loads else instruction.operands[::-1]
    address, gives_address = instruction.address(place), 8 * count > LANE
    by_register = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)  # from (warp, matrix, row, column), and back

    def load(strand: Strand) -> None:
        lanes = (strand.active & gives_address).nonzero()[0]
        rows = strand.program.shared.load(strand.access(statement, lanes), address(strand).take(lanes), 16)
        matrices = np.empty((4, count, 8, 8), np.uint16)
        matrices[lanes[:: 8 * count] // 32] = rows.view(np.uint16).reshape(-1, count, 8, 8)
        for write, pairs in zip(writes, matrices.transpose(by_register).reshape(count, -1), strict=True):
            write(strand, np.ascontiguousarray(pairs))

    def store(strand: Strand) -> None:
        lanes = (strand.active & gives_address).nonzero()[0]
        matrices = np.array([read(strand) for read in reads]).view(np.uint16).reshape(count, 4, 8, 8)
        rows = matrices.transpose(by_register).take(lanes[:: 8 * count] // 32, 0).reshape(-1, 8).view(np.uint8)
        strand.program.shared.store(strand.access(statement, lanes), address(strand).take(lanes), rows)

    writes = [instruction.destination(item, "b32") for item in items_of(registers) if loads]
    reads = [instruction.source(item, "b32") for item in items_of(registers) if not loads]
    return by_whole_warps(load if loads else store)
