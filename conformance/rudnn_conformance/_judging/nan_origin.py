"""Name the kernel line behind a NaN, by running the failing case again in the interpreter."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from rudnn import runtime
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.frames import Frame
from rudnn_conformance._judging.verdict import Mismatch, Verdict

_MOST_NAMED = 3


def can_be_traced(mismatch: Mismatch, settings: RunSettings) -> bool:
    return settings.device != "cuda" and mismatch.worst is not None and math.isnan(mismatch.worst.got)


def traced(mismatch: Mismatch, settings: RunSettings, judge: Callable[[RunSettings], Verdict]) -> Mismatch:
    """As it is, unless interpreted kernels give a NaN in the same element."""
    target = runtime.planning_for(settings.emulated) if settings.emulated else nullcontext()
    with target, runtime.watching() as work, runtime.tracing_nans() as trace:
        again = judge(replace(settings, device="cpu")).mismatch
    if not (work.launches and again and again.worst and mismatch.worst and can_be_traced(again, settings)):
        return mismatch
    if (again.kind, again.worst.index) != (mismatch.kind, mismatch.worst.index):
        return mismatch
    origins = trace.origins_of(again.worst.got)
    opening = (
        "in the interpreter, " * bool(settings.emulated) + "the NaN " + ("may have been" if origins[1:] else "was")
    )
    lines = [f"{opening} {_told(Frame(*one.line, ''), one.loaded_from)}" for one in origins[:_MOST_NAMED]]
    if not trace.stored_any:
        lines = ["no kernel stored a NaN: this element was never written, or the NaN arose outside the kernels"]
    origin = "{}:{}".format(*origins[0].line) if len(origins) == 1 else ""
    return replace(mismatch, message="\n  ".join([mismatch.message, *lines]), nan_origin=origin)


def _told(frame: Frame, loaded_from: str | None) -> str:
    if loaded_from is None:
        return f"first made at {frame.place}{frame.quotation}"
    source = f"`{loaded_from}`" if loaded_from else "memory"
    return f"loaded from {source} at {frame.place}, where no kernel had put it{frame.quotation}"
