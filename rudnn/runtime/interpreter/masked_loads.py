"""What a masked load without `other` gives where its mask is off.

Triton calls those cells undefined, so here they are NaN. But compiled code gives zeros, and many kernels rely on that.
"""

import contextlib
import math
import sys
from collections.abc import Collection, Iterator
from types import FrameType

SourceLine = tuple[str, int]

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
    frame = sys._getframe()
    while frame.f_back and (not frame.f_code.co_name.startswith("interpreted_") or _package_of(frame) == "triton"):
        frame = frame.f_back
    (but, filled), line = _fillings[-1], (frame.f_code.co_filename, frame.f_lineno)
    if line in but or _package_of(frame) == "rudnn":
        return math.nan
    filled.add(line)
    return 0.0


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
