"""One program's shared memory, which remembers who last wrote and read each part of it."""

from functools import cache
from typing import NoReturn

import numpy as np

from rudnn_conformance._devices.emulator.errors import KernelFaultError
from rudnn_conformance._devices.emulator.ordering import Access, Ordering

SHARED_START = 1024  # as on a GPU, whose driver keeps the first kilobyte


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """Where TMA and wgmma keep these bytes, under a swizzle of `span` bytes; 16 stands for none."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


class SharedMemory:
    def __init__(self, size: int, ordering: Ordering) -> None:
        self._size, self._ordering = size, ordering
        self._bytes = np.full(-(-size // 16) * 16, 0xFF, np.uint8)  # NaN in every format
        self._cell = 16  # bytes that are tracked as one: the smallest access so far
        cells = len(self._bytes) // self._cell
        self._writer = np.zeros(cells, np.uint8)
        self._written_at = np.zeros(cells, np.int32)
        self._read_at = np.zeros((ordering.first_copy_queue, cells), np.int32)  # by agent
        self._last_read = np.zeros(ordering.first_copy_queue, np.int32)

    def load(self, access: Access, addresses: np.ndarray, size: int) -> np.ndarray:
        """`size` bytes from each address, as rows."""
        index = self._index(addresses, size)
        cells = self._cells(index, size)
        self._require_written(access, cells)
        if not access.atomic:
            agent, tick = self._agent(access), self._ordering.tick(access)
            self._read_at[agent, cells] = self._last_read[agent] = tick
        return self._bytes.view(f"V{size}").take(index).view(np.uint8).reshape(-1, size)

    def store(self, access: Access, addresses: np.ndarray, rows: np.ndarray) -> None:
        size = rows.shape[1]
        index = self._index(addresses, size)
        cells = self._cells(index, size)
        self._require_read(access, cells)
        items, new = self._bytes.view(f"V{size}"), np.ascontiguousarray(rows).view(f"V{size}")[:, 0]
        if (unordered := self._unordered_writes(access, cells)) is not None:
            # Triton lets every warp that holds a value store it, and no order changes what that leaves.
            changed = (items.take(index).view(np.uint8) != new.view(np.uint8)).reshape(*cells.shape, -1).any(-1)
            if (unordered & changed).any():
                self._fault(access, "writes", self._written_at[cells][unordered & changed][0], "written")
        items[index] = new
        self._writer[cells], self._written_at[cells] = self._agent(access), self._ordering.tick(access)
        if len(access.warps) > 1 and access.warp_of is not None and items.take(index).tobytes() != new.tobytes():
            lost = items.take(index) != new
            if (self._writer[cells[lost, 0]] != np.ravel(self._agent(access))[lost]).any():
                raise KernelFaultError("race", "race on shared memory: two warps write different values to one address")

    def require_written(self, access: Access, addresses: np.ndarray, size: int) -> None:
        self._require_written(access, self._cells(self._index(addresses, size), size))

    def _index(self, addresses: np.ndarray, size: int) -> np.ndarray:
        offsets = addresses - SHARED_START
        if offsets.view(np.uint64).max() > self._size - size:
            stray = offsets[(offsets < 0) | (offsets > self._size - size)][0]
            raise KernelFaultError("address", f"out-of-bounds access to byte {stray} of {self._size} in shared memory")
        if np.bitwise_or.reduce(offsets) % size:
            raise KernelFaultError("address", f"misaligned address: {size} bytes in shared memory")
        return offsets >> size.bit_length() - 1

    def _cells(self, index: np.ndarray, size: int) -> np.ndarray:
        if size < self._cell:
            parts, self._cell = self._cell // size, size
            self._writer, self._written_at = self._writer.repeat(parts), self._written_at.repeat(parts)
            self._read_at = self._read_at.repeat(parts, 1)
        parts = size // self._cell
        return index[:, None] if parts == 1 else (index * parts)[:, None] + _steps(parts)

    def _agent(self, access: Access) -> int | np.ndarray:
        agent = access.warp_of if access.agent is None else access.agent
        assert agent is not None
        return agent[:, None] if isinstance(agent, np.ndarray) else agent

    def _unordered_writes(self, access: Access, cells: np.ndarray) -> np.ndarray | None:
        ordering = self._ordering
        writer, written_at = self._writer.take(cells), self._written_at.take(cells)
        unordered = written_at > ordering.known_to_all(access.warps).take(writer)
        if np.count_nonzero(unordered) and access.warp_of is not None:
            unordered = written_at > ordering.known[access.warp_of[:, None], writer]
        if access.atomic:
            atomic = [tick for tick in np.unique(written_at[unordered]) if ordering.access_at(tick).atomic]
            unordered &= ~np.isin(written_at, atomic)
        return unordered if np.count_nonzero(unordered) else None

    def _require_written(self, access: Access, cells: np.ndarray) -> None:
        if (unordered := self._unordered_writes(access, cells)) is not None:
            self._fault(access, "reads", self._written_at[cells][unordered][0], "written")
        if access.is_asynchronous:
            self._require_fence(access, cells)

    def _require_fence(self, access: Access, cells: np.ndarray) -> None:
        """Tensor cores and TMA see a thread's stores only after a fence.proxy.async, by the writer or the reader."""
        ordering, written_at = self._ordering, self._written_at.take(cells)
        recent = written_at > max(ordering.fenced_at[warp] for warp in access.warps)
        if np.count_nonzero(recent):
            writer = self._writer.take(cells)
            unfenced = recent & (writer < ordering.warps) & (written_at > ordering.fenced_at.take(writer))
            if np.count_nonzero(unfenced):
                other = ordering.access_at(written_at[unfenced][0])
                message = f"race on shared memory: asynchronous work reads what was written at {other.statement.place}"
                raise KernelFaultError("race", f"{message}, with no fence.proxy.async between them")

    def _require_read(self, access: Access, cells: np.ndarray) -> None:
        known = self._ordering.known_to_all(access.warps)
        for agent in np.flatnonzero(self._last_read > known[: len(self._last_read)]):
            read_at = self._read_at[agent].take(cells)
            unordered = read_at > known[agent]
            if np.count_nonzero(unordered) and access.warp_of is not None:
                unordered = read_at > self._ordering.known[access.warp_of, agent][:, None]
            if np.count_nonzero(unordered):
                self._fault(access, "writes", read_at[unordered][0], "read")

    def _fault(self, access: Access, does: str, tick: int, done: str) -> NoReturn:
        other = self._ordering.access_at(tick)
        if other.is_asynchronous:
            work = "product" if other.statement.opcode.startswith("wgmma") else "copy"
            message = f"missing wait: this {does} shared memory that the asynchronous {work} at {other.statement.place}"
            raise KernelFaultError("wait", f"{message} may still be {'reading' if done == 'read' else 'writing'}")
        message = f"race on shared memory: this {does} what another warp has {done} at {other.statement.place}"
        raise KernelFaultError("race", f"{message}, with no barrier between them")


@cache
def _steps(count: int) -> np.ndarray:
    return np.arange(count)
