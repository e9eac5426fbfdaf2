"""What a view's kernel arguments owe to a tensor's shape and strides alone. Cached, since every launch asks."""

import functools
import operator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from rudnn.runtime import interned

constant = interned(tl.constexpr)


def doubled_plus_one(number: int) -> int:
    """A number as a kernel argument that causes no recompiles. `>> 1` gives it back.

    Triton compiles anew for 1 and for multiples of 16, and offers no way to turn that off inside a tuple.
    """
    return 2 * number + 1


class Geometry(NamedTuple):
    granules: int  # the bitwise or of every count of scalars that a vector must divide
    wide: bool  # offsets within the last two axes need 64 bits
    axes: tuple[Any, ...]  # sizes, then strides, each of which `>> 1` gives back
    descriptor_sizes: list[int]
    descriptor_strides: list[int]


def geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> Geometry:
    """While a recipe is recorded, a tensor whose layout may vary has a shape that is no `torch.Size`."""
    return (_cached_geometry if type(shape) is torch.Size else _geometry)(shape, strides)


def _geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> Geometry:
    wide = sum((size - 1) * stride for size, stride in zip(shape[-2:], strides[-2:], strict=True)) >= 2**31
    outer = list(zip(shape[:-1], strides[:-1], strict=True))
    one = constant(doubled_plus_one(1))
    if strides[-1:] == (1,):  # the vector size says all that the compiler needs to know of alignment
        axes = [*map(doubled_plus_one, (*shape, *strides[:-1])), one]
        granules = functools.reduce(operator.or_, (stride for size, stride in outer if size > 1), shape[-1])
    else:
        axes = [*(2 * size for size in shape), *(one if stride == 1 else 2 * stride for stride in strides)]
        granules = 1
    # The hardware has no stride 0: a broadcast axis gets one index, and `matrix` always asks for that one.
    sizes = [*(size if stride else 1 for size, stride in outer), *shape[-1:]]
    steps = [*(stride if size > 1 and stride else shape[-1] for size, stride in outer), 1]
    return Geometry(granules, wide, tuple(axes), sizes, steps)


_cached_geometry = functools.lru_cache(maxsize=4096)(_geometry)
