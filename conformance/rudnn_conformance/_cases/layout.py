"""Where a tensor's elements lie in memory."""

import math
from dataclasses import dataclass

GUARD = 256  # elements of poison before and after a tensor; a multiple of 16, so that it keeps the alignment
WRAP = 2**31  # the first offset that int32 cannot hold


@dataclass(frozen=True)
class Layout:
    """The default is contiguous."""

    order: tuple[int, ...] = ()  # the axes in memory, outermost first; () is row-major
    gaps: tuple[int, ...] = ()  # for each axis, how much longer it is in the tensor that this one was sliced from
    step: int = 1  # the stride of the innermost axis
    offset: int = 0  # how many elements past an aligned address the tensor starts
    repeated: int | None = None  # an axis with stride 0
    huge: int | None = None  # an axis whose last index lies 2**31 elements or more from its first

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        strides, extent = [0] * len(shape), self.step
        for axis in reversed(self.order or range(len(shape))):
            if axis not in (self.repeated, self.huge):
                strides[axis] = extent
                extent *= max(1, shape[axis]) + (self.gaps[axis] if self.gaps else 0)
        if self.huge is not None:
            apart = max(extent, math.ceil(WRAP / max(1, shape[self.huge] - 1)))
            strides[self.huge] = math.ceil(apart / GUARD) * GUARD
        return tuple(strides)


CONTIGUOUS = Layout()
