"""Races between the programs of one launch.

On the CPU programs run in order, which hides a store that spills into the next program's rows. So each element
remembers when it was read and written. Programs are ordered only by atomics on a single address, as in a lock.
"""

import bisect
import contextlib
import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from rudnn.runtime.watch import Region

_PAGE = 10  # bits
_MOST_PUT_OFF = 2**22  # addresses of reads that are kept as they came, in case the tensor is never written
# When a cell was first read, last stored to, last changed by a store, and last changed by an atomic.
_READ, _WRITTEN, _CHANGED, _UPDATED = range(4)


class RaceError(RuntimeError):
    """The result depends on the order in which programs run."""


def bytes_at(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))


class _Storage:
    """The times of the accesses to each cell of one storage. Only the pages that are touched take memory."""

    def __init__(self, region: "Region", cell: int) -> None:
        storage = region.tensor.untyped_storage()
        self.start, self.cell = storage.data_ptr(), cell
        self.values = bytes_at(self.start, storage.nbytes() // cell * cell).view(f"u{cell}")
        self.times = np.zeros((4, 1 << _PAGE), np.int32)
        self.is_written = False
        self._slots, self._used = np.zeros((len(self.values) >> _PAGE) + 1, np.int64), 1
        self._put_off: list[tuple[np.ndarray, int, int]] = []
        self._put_off_size = 0

    def cells(self, addresses: np.ndarray, width: int) -> np.ndarray:
        first = (addresses.astype(np.int64).reshape(-1, 1) - self.start) // self.cell
        return (first + np.arange(width // self.cell)).ravel()

    def places(self, cells: np.ndarray) -> np.ndarray:
        """Their columns in `times`."""
        pages = cells >> _PAGE
        if not (slots := self._slots.take(pages)).all():
            new = np.unique(pages[slots == 0])
            self._slots[new], self._used = np.arange(self._used, self._used + len(new)), self._used + len(new)
            if (missing := (self._used << _PAGE) - self.times.shape[1]) > 0:
                self.times = np.pad(self.times, ((0, 0), (0, max(missing, self.times.shape[1]))))
            slots = self._slots.take(pages)
        return slots << _PAGE | cells & (1 << _PAGE) - 1

    def note_read(self, addresses: np.ndarray, width: int, time: int) -> None:
        self._put_off.append((addresses, width, time))
        self._put_off_size += addresses.size
        if self._put_off_size > _MOST_PUT_OFF:
            self.catch_up()

    def catch_up(self) -> None:
        for addresses, width, time in self._put_off:
            places = self.places(self.cells(addresses, width))
            self.times[_READ, places[self.times[_READ].take(places) == 0]] = time
        self._put_off, self._put_off_size = [], 0


class Races:
    def __init__(self) -> None:
        self._storages: dict[tuple[int, int], _Storage] = {}
        self._time = 0
        self._programs: list[tuple[int, ...]] = []
        self._starts: list[int] = []  # the time at which each began
        self._known: dict[int, int] = {}  # by earlier program: the time up to which the running one comes after it
        self._locks: dict[int, dict[int, int]] = {}  # the same, by the address of an atomic

    def start(self, program: tuple[int, ...]) -> None:
        self._time += 1
        self._programs.append(program)
        self._starts.append(self._time)
        self._known = {}

    def read(self, region: "Region", addresses: np.ndarray, width: int, *, atomic: bool = False) -> None:
        storage = self._storage(region, width)
        if atomic:
            self._synchronise(addresses)
            return
        if storage.is_written:
            cells = storage.cells(addresses, width)
            places = storage.places(cells)
            # A program that stored the value itself reads it back, whoever else stored it too.
            theirs = storage.times[_WRITTEN].take(places) < self._starts[-1]
            self._require_order(region, storage, cells, storage.times[_CHANGED].take(places) * theirs, "reads", "wrote")
            self._require_order(region, storage, cells, storage.times[_UPDATED].take(places), "reads", "updated")
        storage.note_read(addresses, width, self._time)

    @contextlib.contextmanager
    def writing(self, region: "Region", addresses: np.ndarray, width: int, *, atomic: bool = False) -> Iterator[None]:
        """Around the store. One that leaves an element as it was changes no result."""
        storage = self._storage(region, width)
        storage.is_written = True
        storage.catch_up()
        cells = storage.cells(addresses, width)
        places, before = storage.places(cells), storage.values.take(cells)
        yield
        changed, times = storage.values.take(cells) != before, storage.times
        unlocks = not atomic and self._holds_lock(addresses)
        if atomic or unlocks:
            self._synchronise(addresses)
        for earlier, done in ((_WRITTEN, "wrote"), (_READ, "read"), *([] if atomic else [(_UPDATED, "updated")])):
            theirs = times[earlier].take(places) * changed
            self._require_order(region, storage, cells, theirs, "updates" if atomic else "writes", done)
        if atomic or unlocks:
            times[_UPDATED, places[changed]] = self._time - 1
        else:
            times[_WRITTEN, places], times[_CHANGED, places[changed]] = self._time, self._time

    def _storage(self, region: "Region", width: int) -> _Storage:
        key = region.storage_start, min(width, region.item_size, 8)
        if key not in self._storages:
            self._storages[key] = _Storage(region, key[1])
        return self._storages[key]

    def _holds_lock(self, addresses: np.ndarray) -> bool:
        return addresses.size == 1 and len(self._starts) - 1 in self._locks.get(int(addresses.flat[0]), ())

    def _synchronise(self, addresses: np.ndarray) -> None:
        if addresses.min() == addresses.max():
            lock = self._locks.setdefault(int(addresses.flat[0]), {})
            for program, time in [*lock.items(), *self._known.items(), (len(self._starts) - 1, self._time)]:
                lock[program] = self._known[program] = max(time, lock.get(program, 0))
        self._time += 1

    def _require_order(
        self, region: "Region", storage: _Storage, cells: np.ndarray, times: np.ndarray, does: str, done: str
    ) -> None:
        theirs = (times > 0) & (times < self._starts[-1])
        for time in np.unique(times[theirs]).tolist() if theirs.any() else ():
            other = bisect.bisect_right(self._starts, time) - 1
            if self._known.get(other, 0) < time:
                address = storage.start + int(cells[times == time][0]) * storage.cell
                raise RaceError(
                    f"race between programs: program {self._programs[-1]} {does} offset "
                    f"{(address - region.start) // region.item_size} of `{region.name}`, which program "
                    f"{self._programs[other]} {done}, so the result depends on their order"
                )
