"""Fresh tensors hold NaN, so that an output which is never written cannot pass by luck."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def poison_of(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Wraps the operators under `torch.empty` and all its kin, for every thread and for C++ extensions too.

    torch's deterministic mode and its dispatch modes could do this, but both change which kernels torch runs.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for backend in ("CPU", "CUDA") if torch.cuda.is_available() else ("CPU",):
                for name, wrapper in (("empty.memory_format", _made), ("empty_strided", _made), ("resize_", _grown)):
                    stock = torch.library.get_kernel(f"aten::{name}", backend)
                    library.impl(name, partial(wrapper, stock), backend, with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()


def _made(stock: Any, keys: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    tensor = stock.call_boxed(keys, *arguments, **options)
    _fill(tensor, 0)
    return tensor


def _grown(stock: Any, keys: Any, tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    held = tensor.untyped_storage().nbytes()
    stock.call_boxed(keys, tensor, *arguments, **options)
    _fill(tensor, held)
    return tensor


def _fill(tensor: torch.Tensor, first_byte: int) -> None:
    """From there to the end of its storage."""
    first, end = math.ceil(first_byte / tensor.itemsize), tensor.untyped_storage().nbytes() // tensor.itemsize
    if first < end:
        fresh = tensor.data.as_strided((end - first,), (1,), first)  # through .data, which autograd does not follow
        if tensor.dtype in (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64):
            fresh.fill_(poison_of(tensor.dtype))
        else:  # all ones are a NaN, or the largest unsigned integer
            fresh.view(torch.uint8).fill_(0xFF)
