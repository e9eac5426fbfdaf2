"""The interpreter's loads, stores and atomics, checked and counted."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as raw_memory
from triton.runtime.interpreter import TensorHandle

from rudnn.runtime.interpreter.arithmetic import FaithfulArithmetic
from rudnn.runtime.races import Races
from rudnn.runtime.watch import OutOfBoundsError, Region, Work


class OwnedPointer(tl.pointer_type):
    """A pointer type that remembers its tensor. The interpreter hands a type on through all address arithmetic."""

    def __init__(self, element: Any, region: Region) -> None:
        super().__init__(element)
        self.region = region


class CheckedBuilder(FaithfulArithmetic):
    regions: list[Region]
    work: Work
    races: Races | None

    def _touch(self, pointers: TensorHandle, mask: Any, verb: str) -> tuple[Region, np.ndarray, int] | None:
        """Check an access, and give its tensor, its addresses and the bytes at each. None if it is all masked."""
        active = np.broadcast_to(mask, pointers.data.shape)
        addresses = pointers.data if active.all() else pointers.data[active.astype(bool)]
        if addresses.size == 0:
            return None
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        owners = [pointers.dtype.region] if isinstance(pointers.dtype, OwnedPointer) else self.regions
        for region in owners:
            if region.holds(addresses, width):
                return region, addresses, width
        nearest = min(owners, key=lambda region: abs(int(addresses.min()) - region.start))
        message = f"out-of-bounds {verb} in program {self.grid_idx}: {nearest.explain(addresses, width)}"
        raise OutOfBoundsError(message, nearest.start, nearest.first_stray(addresses, width))

    def _writing(self, pointers: TensorHandle, mask: Any, verb: str) -> AbstractContextManager[None]:
        if not (touched := self._touch(pointers, mask, verb)):
            return nullcontext()
        _, addresses, width = touched
        self.work.stored_bytes += addresses.size * width
        return self.races.writing(*touched, atomic=verb == "atomic") if self.races else nullcontext()

    def create_masked_load(
        self,
        pointers: TensorHandle,
        mask: TensorHandle,
        other: Any,
        cache_modifier: Any,
        eviction_policy: Any,
        is_volatile: bool,
    ) -> TensorHandle:
        # Descriptor loads pass a bare array as their mask, and an array has `data` too.
        if touched := self._touch(pointers, np.asarray(mask.data), "load"):
            region, addresses, width = touched
            self.work.loads[region.start] += addresses.size * width
            if self.races:
                self.races.read(*touched, atomic=is_volatile)
        return super().create_masked_load(pointers, mask, other, cache_modifier, eviction_policy, is_volatile)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *args: Any) -> None:
        with self._writing(pointers, np.asarray(mask.data), "store"):
            super().create_masked_store(pointers, value, mask, *args)

    def create_atomic_cas(self, pointers: TensorHandle, *args: Any) -> TensorHandle:
        with self._writing(pointers, True, "atomic"):
            return super().create_atomic_cas(pointers, *args)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *args: Any
    ) -> TensorHandle:
        with self._writing(pointers, mask.data, "atomic"):
            if value.dtype.scalar.is_bf16():
                return self._atomic_add_bfloat16(pointers, value, mask)
            return super().create_atomic_rmw(op, pointers, value, mask, *args)

    def _atomic_add_bfloat16(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle) -> TensorHandle:
        """Adds in rounds, each to distinct addresses, so that no addend is lost."""
        pending = np.broadcast_to(mask.data, pointers.data.shape).copy()
        previous = np.zeros_like(value.data)
        while pending.any():
            turn = np.zeros(pending.shape, bool)
            turn.flat[np.flatnonzero(pending)[np.unique(pointers.data[pending], return_index=True)[1]]] = True
            previous = raw_memory.load(pointers.data, turn, previous, previous.dtype)
            raw_memory.store(pointers.data, self.create_fadd(TensorHandle(previous, tl.bfloat16), value).data, turn)
            pending &= ~turn
        return TensorHandle(previous, tl.bfloat16)

    def create_select(self, condition: TensorHandle, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        result = super().create_select(condition, lhs, rhs)
        if isinstance(result.dtype, OwnedPointer) and lhs.dtype is not rhs.dtype:
            result.dtype = tl.pointer_type(result.dtype.element_ty)
        return result

    def create_dot(self, lhs: TensorHandle, rhs: TensorHandle, *args: Any) -> TensorHandle:
        self.work.flops += 2 * lhs.data.size * rhs.data.shape[-1]
        return super().create_dot(lhs, rhs, *args)
