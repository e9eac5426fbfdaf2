"""The tensors of one launch. A pointer's top bits name its tensor, so that it is held to that tensor's elements."""

import gc
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from rudnn.runtime import Region, WatchedLaunch, Work
from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError

_TAG = 52  # the first bit above any offset that a real address could be given
_HALF_A_TAG = 1 << _TAG - 1


class GlobalMemory:
    def __init__(self, launch: WatchedLaunch, work: Work) -> None:
        self._work, self._whole_buffers, self._races = work, launch.whole_buffers, launch.races
        self._regions: list[Region] = []
        self._windows: dict[tuple[int, int], np.ndarray] = {}
        self._has_read_tables = False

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
        if np.count_nonzero(tags) < len(tags):
            addresses = np.where(tags, addresses, self._tagged(addresses, tags == 0, verb))
            tags = (addresses + _HALF_A_TAG) >> _TAG
        first = int(tags[0])
        mixed = np.count_nonzero(tags != first)
        for tag in np.unique(tags).tolist() if mixed else [first]:
            if not 0 < tag <= len(self._regions):
                raise KernelFaultError("address", f"out-of-bounds {verb}: the address points to no tensor")
            which = tags == tag if mixed else slice(None)
            real, number = addresses[which] - (tag << _TAG), tag - 1
            region = self._regions[number]
            if not region.holds(real, size):
                raise KernelFaultError("address", f"out-of-bounds {verb}: {region.explain(real, size)}")
            if np.bitwise_or.reduce(real) % alignment:
                offset = (int(real[real % alignment != 0][0]) - region.start) // region.item_size
                message = f"misaligned address: a {verb} that needs a multiple of {alignment} bytes"
                raise KernelFaultError("address", f"{message} starts at offset {offset} of `{region.name}`")
            yield which, region, self._window(number, size), real

    def _tagged(self, addresses: np.ndarray, plain: np.ndarray, verb: str) -> np.ndarray:
        """A pointer that was read from a table, as in a grouped product, belongs to a tensor that holds its target."""
        if addresses[plain].min() < 4096:
            raise KernelFaultError("address", f"out-of-bounds {verb}: the address points to no tensor")
        if not self._has_read_tables:
            self._add_listed_tensors()
        addresses, plain = addresses.copy(), plain.copy()
        for tag, region in enumerate(self._regions, 1):
            within = plain & (addresses >= region.start) & (addresses < region.start + region.span)
            if within.any() and region.holds(addresses[within], 1):
                addresses[within] += tag << _TAG
                plain &= ~within
        if plain.any():
            raise NotEmulatedError("pointers into no tensor that is an argument or is listed in one")
        return addresses

    def _add_listed_tensors(self) -> None:
        """Those whose `data_ptr()` stands in an argument. Only Python's list of its objects leads back to them."""
        tables = [one.tensor for one in self._regions if one.tensor.dtype in (torch.int64, torch.uint64)]
        listed = {address for table in tables for address in table.flatten().tolist()}
        live = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
        found = [one for one in live if one.is_cpu and torch._C._has_storage(one) and one.data_ptr() in listed]
        for tensor in sorted(found, key=lambda one: -one.numel()):  # of views that start together, the largest
            self.add("a tensor from a table", tensor)
        self._has_read_tables = True

    def _window(self, number: int, size: int) -> np.ndarray:
        """Item i is the `size` bytes from the region's byte i on."""
        if (number, size) not in self._windows:
            region = self._regions[number]
            buffer = region.as_bytes()
            self._windows[number, size] = np.ndarray(region.span - size + 1, f"V{size}", buffer, strides=(1,))
        return self._windows[number, size]
