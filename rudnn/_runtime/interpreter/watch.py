"""Bounds checks and work counts for interpreted kernels."""

import functools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch


class OutOfBoundsError(IndexError):
    """A kernel touched memory that belongs to none of its tensor's elements."""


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
    work: Work = field(default_factory=Work)


class Region:
    """The addresses that a kernel may touch through one tensor argument."""

    def __init__(self, name: str, tensor: torch.Tensor, whole_buffer: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.start = tensor.data_ptr()
        self.item_size = tensor.element_size()
        # (stride in bytes, size), innermost first
        self.axes = sorted(
            (stride * self.item_size, size)
            for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
            if size > 1 and stride > 0
        )
        self.span, self.has_gaps, self.interleaved = self.item_size, False, False
        for stride, size in self.axes:
            self.has_gaps |= stride > self.span
            self.interleaved |= stride < self.span
            self.span += stride * (size - 1)
        if whole_buffer:
            self.span = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * self.item_size
            self.has_gaps = False
        elif tensor.numel() == 0:
            self.span = 0

    def holds(self, addresses: np.ndarray, width: int) -> bool:
        """Whether `width` bytes at each address belong to the tensor."""
        if int(addresses.min()) < self.start or int(addresses.max()) + width > self.start + self.span:
            return False
        if not self.has_gaps:
            return True
        offsets = addresses.astype(np.int64) - self.start
        return all(self._holds_bytes(offsets + byte) for byte in range(0, width, self.item_size))

    def _holds_bytes(self, offsets: np.ndarray) -> bool:
        if self.interleaved:
            return bool(np.isin(offsets - offsets % self.item_size, self._element_offsets).all())
        for stride, size in reversed(self.axes):
            offsets = offsets - np.minimum(offsets // stride, size - 1) * stride
        return bool(offsets.max() < self.item_size)

    @functools.cached_property
    def _element_offsets(self) -> np.ndarray:
        return np.unique(functools.reduce(np.add.outer, (np.arange(size) * stride for stride, size in self.axes)))

    def explain(self, addresses: np.ndarray, width: int) -> str:
        stray = next(address for address in addresses.reshape(-1, 1) if not self.holds(address, width))
        return (
            f"offset {(int(stray[0]) - self.start) // self.item_size} of `{self.name}` is not one of its elements "
            f"(shape {tuple(self.tensor.shape)}, strides {self.tensor.stride()})"
        )
