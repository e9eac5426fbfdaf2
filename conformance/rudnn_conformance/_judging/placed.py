"""A tensor in its layout, with poison all around it."""

import torch

from rudnn_conformance._cases.layout import GUARD, WRAP, Layout
from rudnn_conformance._devices.poison import poison_of
from rudnn_conformance._judging.verdict import NotRunError


class Placed:
    """A tensor laid out in a poisoned buffer, which can tell later whether that buffer was written to."""

    def __init__(self, values: torch.Tensor, layout: Layout, device: torch.device) -> None:
        shape, strides = tuple(values.shape), layout.strides(tuple(values.shape))
        start = GUARD + layout.offset
        length = start + _span(shape, strides) + GUARD
        buffer = _allocate(length, values.dtype, device)
        self._watched = buffer
        if layout.huge is not None and values.numel():
            # Only the surroundings of each slab are poisoned, so a CPU touches few of the pages.
            slabs, apart = shape[layout.huge], strides[layout.huge]
            self._watched = buffer.as_strided((slabs, min(apart, length - (slabs - 1) * apart)), (apart, 1))
        self._watched.fill_(poison_of(values.dtype))
        self._target = buffer.as_strided(shape, strides, start)
        if layout.repeated is not None and values.numel():
            self._target, values = self._target.select(layout.repeated, 0), values.select(layout.repeated, 0)
        self._target.copy_(values)
        self._before = self._watched.clone()
        self._values = self._target.clone()
        self.tensor = buffer.as_strided(shape, strides, start).detach()

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self.tensor.untyped_storage().data_ptr()

    def elements_changed(self) -> bool:
        return not same_bits(self._target, self._values)

    def surroundings_changed(self) -> bool:
        written = self._target.clone()
        # Through .data, so that autograd does not take this for a change to the tensor.
        self._target.data.copy_(self._values)
        changed = not same_bits(self._watched, self._before)
        self._target.data.copy_(written)
        return changed


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return torch.equal(first.view(bits), second.view(bits))


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _allocate(length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    needed = length * dtype.itemsize
    if length >= WRAP and device.type == "cuda":
        torch.cuda.empty_cache()
        if needed > torch.cuda.mem_get_info(device)[0] // 2:
            raise NotRunError(f"needs {needed / 2**30:.0f} GiB, over half of the free GPU memory")
    try:
        return torch.empty(length, dtype=dtype, device=device)
    except RuntimeError as error:
        if length < WRAP:
            raise
        raise NotRunError(f"needs {needed / 2**30:.0f} GiB of address space") from error
