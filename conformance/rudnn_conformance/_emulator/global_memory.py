"""The tensors of one launch. A pointer's top bits name its tensor, so that it is held to that tensor's elements."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from rudnn._runtime.races import bytes_at
from rudnn._runtime.watch import Region, WatchedLaunch, Work
from rudnn_conformance._emulator.errors import KernelFaultError, NotEmulatedError

_TAG = 52  # the first bit above any offset that a real address could be given
_HALF_A_TAG = 1 << _TAG - 1


class GlobalMemory:
    def __init__(self, launch: WatchedLaunch, work: Work) -> None:
        self._work, self._whole_buffers, self._races = work, launch.whole_buffers, launch.races
        self._regions: list[Region] = []
        self._windows: dict[tuple[int, int], np.ndarray] = {}

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """The pointer that the kernel gets for this tensor."""
        self._regions.append(Region(name, tensor, self._whole_buffers))
        return (len(self._regions) << _TAG) + tensor.data_ptr()

    def add_bytes(self, name: str, data: bytes) -> int:
        return self.add(name, torch.frombuffer(bytearray(data), dtype=torch.uint8).clone())

    def load(self, addresses: np.ndarray, size: int, alignment: int = 0, *, atomic: bool = False) -> np.ndarray:
        """`size` bytes from each address, as rows."""
        loaded = np.empty(len(addresses), f"V{size}")
        for which, region, window, real in self._locate(addresses, size, alignment or size, "load"):
            if self._races:
                self._races.read(region, real, size, atomic=atomic)
            loaded[which] = window[real - region.start]
            self._work.loads[region.start] += len(real) * size
        return loaded.view(np.uint8).reshape(-1, size)

    def store(self, addresses: np.ndarray, rows: np.ndarray, alignment: int = 0, *, atomic: bool = False) -> None:
        size = rows.shape[1]
        for which, region, window, real in self._locate(addresses, size, alignment or size, "store"):
            with self._races.writing(region, real, size, atomic=atomic) if self._races else nullcontext():
                window[real - region.start] = np.ascontiguousarray(rows).view(window.dtype)[which, 0]
        self._work.stored_bytes += rows.size

    def check(self, addresses: np.ndarray, size: int, alignment: int, verb: str) -> None:
        list(self._locate(addresses, size, alignment, verb))

    def text_at(self, address: int) -> str:
        return bytes(self._regions[(address >> _TAG) - 1].tensor.numpy()).rstrip(b"\0").decode(errors="replace")

    def _locate(
        self, addresses: np.ndarray, size: int, alignment: int, verb: str
    ) -> Iterator[tuple[Any, Region, np.ndarray, np.ndarray]]:
        tags = (addresses + _HALF_A_TAG) >> _TAG
        first = int(tags[0])
        mixed = np.count_nonzero(tags != first)
        for tag in np.unique(tags).tolist() if mixed else [first]:
            which = tags == tag if mixed else slice(None)
            real = addresses[which] - (tag << _TAG)
            number = tag - 1 if 0 < tag <= len(self._regions) else self._owner(real, size, tag, verb)
            region = self._regions[number]
            if not region.holds(real, size):
                raise KernelFaultError("address", f"out-of-bounds {verb}: {region.explain(real, size)}")
            if np.bitwise_or.reduce(real) % alignment:
                offset = (int(real[real % alignment != 0][0]) - region.start) // region.item_size
                raise KernelFaultError(
                    "address",
                    f"misaligned address: a {verb} that needs a multiple of {alignment} bytes "
                    f"starts at offset {offset} of `{region.name}`",
                )
            yield which, region, self._window(number, size), real

    def _owner(self, addresses: np.ndarray, size: int, tag: int, verb: str) -> int:
        """For a pointer that did not come from an argument, such as one read from a table."""
        if tag or addresses.min() < 4096:
            raise KernelFaultError("address", f"out-of-bounds {verb}: the address points to no tensor")
        for number, region in enumerate(self._regions):
            if region.holds(addresses, size):
                return number
        raise NotEmulatedError("pointers to tensors that are not among the kernel's arguments")

    def _window(self, number: int, size: int) -> np.ndarray:
        """Item i is the `size` bytes from the region's byte i on."""
        if (number, size) not in self._windows:
            region = self._regions[number]
            buffer = bytes_at(region.start, region.span)
            self._windows[number, size] = np.ndarray(region.span - size + 1, f"V{size}", buffer, strides=(1,))
        return self._windows[number, size]
