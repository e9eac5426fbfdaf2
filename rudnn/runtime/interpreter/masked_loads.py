"""What a masked load without `other` gives where its mask is off.

Triton calls those cells undefined, so here they are NaN. But compiled code gives zeros, and many kernels rely on that.
"""

import contextlib
import math
from collections.abc import Collection, Iterator

from rudnn.runtime.interpreter.lines import SourceLine, kernel_frame, line_of, package_of

_fillings: list[tuple[Collection[SourceLine], set[SourceLine]]] = []


@contextlib.contextmanager
def zero_filling(but: Collection[SourceLine] = ()) -> Iterator[set[SourceLine]]:
    """Meanwhile they are zeros, except in rudnn's own code and at the lines in `but`. Yields the lines with zeros."""
    _fillings.append((but, filled := set[SourceLine]()))
    try:
        yield filled
    finally:
        _fillings.pop()


def filling() -> float:
    """For the load that is being interpreted."""
    if not _fillings:
        return math.nan
    frame = kernel_frame()
    (but, filled), line = _fillings[-1], line_of(frame)
    if line in but or package_of(frame) == "rudnn":
        return math.nan
    filled.add(line)
    return 0.0
