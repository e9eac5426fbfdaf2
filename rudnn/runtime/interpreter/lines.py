"""Which line of a kernel is being interpreted."""

import sys
from types import FrameType

SourceLine = tuple[str, int]


def kernel_frame() -> FrameType:
    """The innermost, apart from Triton's own jit functions."""
    frame = sys._getframe()
    while frame.f_back and (not frame.f_code.co_name.startswith("interpreted_") or package_of(frame) == "triton"):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> SourceLine:
    return frame.f_code.co_filename, frame.f_lineno


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
