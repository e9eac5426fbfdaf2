"""Bounds checks and work counts for kernels that run on the CPU."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rudnn.runtime.races import Races, bytes_at

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)  # CUDA's


class OutOfBoundsError(IndexError):
    """A kernel touched memory that belongs to none of its tensor's elements."""

    def __init__(self, message: str, start: int = 0, offset: int = 0) -> None:
        super().__init__(message)
        self.start, self.offset = start, offset  # the tensor's address, and the stray offset from there in elements


@dataclass
class Work:
    launches: int = 0
    flops: int = 0  # of tile products, padding included
    stored_bytes: int = 0
    loads: Counter[int] = field(default_factory=Counter)  # bytes, by the address of the tensor they came from

    @property
    def loaded_bytes(self) -> int:
        return self.loads.total()

    def loaded_from(self, tensor: torch.Tensor) -> int:
        return self.loads[tensor.data_ptr()]


@dataclass
class Watch:
    whole_buffers: bool = False
    end_programs: int | None = None
    may_race: bool = False
    work: Work = field(default_factory=Work)


_watches: list[Watch] = []


@contextlib.contextmanager
def watching(*, whole_buffers: bool = False, end_programs: int | None = None, may_race: bool = False) -> Iterator[Work]:
    """Count the work of the kernels that run on the CPU meanwhile, and raise `RaceError` if their programs race.

    Blocks nest, and their options add up.
    With `whole_buffers`, a kernel may touch all of a tensor's storage and not only its elements.
    With `end_programs`, only that many programs at each end of a grid run. With 0, the grid is only checked.
    `may_race` is for inputs whose result is unspecified.
    """
    _watches.append(Watch(whole_buffers, end_programs, may_race))
    try:
        yield _watches[-1].work
    finally:
        _watches.pop()


class WatchedLaunch:
    """What the open `watching` blocks ask of one launch."""

    def __init__(self, grid: Iterable[Any]) -> None:
        sizes = tuple(map(int, grid))
        if len(sizes) > 3 or any(not 0 <= size <= limit for size, limit in zip(sizes, _GRID_LIMITS, strict=False)):
            raise ValueError(f"a GPU cannot launch the grid {sizes}: CUDA's limits are {_GRID_LIMITS}")
        self.grid = sizes + (1,) * (3 - len(sizes))
        self._watches = list(_watches)
        self.whole_buffers = any(watch.whole_buffers for watch in _watches)
        forbids_races = _watches and not any(watch.may_race for watch in _watches)
        self.races = Races() if forbids_races and math.prod(self.grid) > 1 else None

    def programs(self) -> Iterator[tuple[int, ...]]:
        count = math.prod(self.grid)
        ends = min((watch.end_programs for watch in self._watches if watch.end_programs is not None), default=count)
        for program in range(count) if 2 * ends >= count else [*range(ends), *range(count - ends, count)]:
            index = tuple(map(int, np.unravel_index(program, self.grid, order="F")))
            if self.races:
                self.races.start(index)
            yield index

    def report(self, work: Work) -> None:
        for watch in self._watches:
            watch.work.launches += 1
            watch.work.flops += work.flops
            watch.work.stored_bytes += work.stored_bytes
            watch.work.loads += work.loads


class Region:
    """The addresses that a kernel may touch through one tensor argument."""

    def __init__(self, name: str, tensor: torch.Tensor, whole_buffer: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.start = tensor.data_ptr()
        self.storage_start = tensor.untyped_storage().data_ptr()
        self.item_size = tensor.element_size()
        # (stride in bytes, size), innermost first
        self.axes = sorted(
            (stride * self.item_size, size)
            for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
            if size > 1 and stride > 0
        )
        self.span, self.has_gaps, self.interleaved = self.item_size, False, False
        self.run = self.item_size  # the bytes that lie together before the first gap
        for stride, size in self.axes:
            self.has_gaps |= stride > self.span
            self.interleaved |= stride < self.span
            self.span += stride * (size - 1)
            self.run = self.run if self.has_gaps else self.span
        if whole_buffer:
            self.span = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * self.item_size
            self.has_gaps = False
        elif tensor.numel() == 0:
            self.span = 0

    def as_bytes(self) -> np.ndarray:
        """The memory of the whole span, gaps included. It is no copy."""
        return bytes_at(self.start, self.span)

    def holds(self, addresses: np.ndarray, width: int) -> bool:
        """Whether `width` bytes at each address belong to the tensor."""
        if int(addresses.min()) < self.start or int(addresses.max()) + width > self.start + self.span:
            return False
        if not self.has_gaps:
            return True
        offsets = addresses.astype(np.int64) - self.start
        if self.interleaved or self._runs_touch:
            offsets = (offsets.reshape(-1, 1) + np.arange(0, width, self.item_size)).ravel()
            width = min(width, self.item_size)
        if self.interleaved:
            return bool(np.isin(offsets - offsets % self.item_size, self._element_offsets).all())
        for stride, size in reversed(self.axes):
            if stride > self.run:
                offsets = offsets - np.minimum(offsets // stride, size - 1) * stride
        return bool(offsets.max() + width <= self.run)

    @functools.cached_property
    def _runs_touch(self) -> bool:
        """Whether an outer axis goes on right after the last element of the axes within it."""
        spans = itertools.accumulate((stride * (size - 1) for stride, size in self.axes), initial=self.item_size)
        return any(self.run < stride == span for (stride, _), span in zip(self.axes, spans, strict=False))

    @functools.cached_property
    def _element_offsets(self) -> np.ndarray:
        return np.unique(functools.reduce(np.add.outer, (np.arange(size) * stride for stride, size in self.axes)))

    def first_stray(self, addresses: np.ndarray, width: int) -> int:
        """As an offset in elements."""
        stray = next(address for address in addresses.reshape(-1, 1) if not self.holds(address, width))
        elements = stray.astype(np.int64) + np.arange(0, width, self.item_size)[:, None]  # of a vector
        stray = next((one for one in elements if not self.holds(one, self.item_size)), stray)
        return (int(stray[0]) - self.start) // self.item_size

    def explain(self, addresses: np.ndarray, width: int) -> str:
        return (
            f"offset {self.first_stray(addresses, width)} of `{self.name}` is not one of its elements "
            f"(shape {tuple(self.tensor.shape)}, strides {self.tensor.stride()})"
        )
