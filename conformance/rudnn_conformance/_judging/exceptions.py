"""What an exception from the subject means: a refusal, a gap in this machine, no backward pass, or a failure."""

import dis
import re
import traceback
from functools import partial
from types import FrameType
from typing import Any

from rudnn import runtime
from rudnn_conformance._devices.emulator import Emulation, NotEmulatedError
from rudnn_conformance._judging.frames import Frame, telling_frame
from rudnn_conformance._judging.verdict import NOT_EMULATED, NOT_EQUIPPED, NOT_INTERPRETED, Mismatch, Verdict

_NEVER_THEIRS = ("torch", "triton", "numpy")
_NO_DERIVATIVE = re.compile(  # for a Function, a custom operator and a built-in one
    r"implement either the backward or vjp|no autograd formula was registered|derivative for .* is not implemented"
)
_NO_GPU = re.compile(  # as torch, CUDA and Triton say it
    r"no NVIDIA driver|not compiled with CUDA|No CUDA GPUs|CUDA driver version is insufficient|no CUDA-capable device"
    r"|0 active drivers|libcuda\.so|without ATen_cuda library|with arguments from the '(CPU|CUDA)' backend"
    r"|does not have a kernel registered for cpu|Tried to instantiate dummy base class|not linked with support for cuda"
)
_DECLARE_NO_GRADIENTS = "If it has no backward pass, declare that: Supports(gradients=False), or --no-gradients."
_NO_REFUSAL = "A NotImplementedError counts as unsupported only where a raise statement of your own code starts it."


def refusal(error: BaseException, subject: Any) -> Verdict | None:
    """The verdict "unsupported", if a `raise NotImplementedError` in the subject's own code is behind `error`."""
    if not isinstance(error, NotImplementedError):
        return None
    frame, instruction = _origin(error)
    # torch's native code leaves no frame, so what it raises seems to come from the line that called it.
    if dis.opname[frame.f_code.co_code[instruction]] != "RAISE_VARARGS" or not _belongs_to(subject, frame):
        return None
    return Verdict("unsupported", reason=str(error) or "NotImplementedError")


def gap_behind(error: BaseException) -> Verdict | None:
    """The verdict "not run", if this machine lacks a package or a real GPU, or the interpreter lacks something."""
    for link in _chain(error):
        asks_the_driver = isinstance(link, AttributeError) and isinstance(link.obj, runtime.StandIn)
        if isinstance(link, ImportError) or asks_the_driver or _NO_GPU.search(str(link)):
            frame, said = _telling_frame_of(error), re.split(r"\n|(?<=\.) ", str(link))[0][:200]
            told = f"{type(link).__name__}: {said} (at {frame.place}){frame.quotation}"
            return Verdict("not_run", reason=f"{NOT_EQUIPPED}: {told}")
        if isinstance(link, NotImplementedError) and _module_of(_origin(link)[0]) == "triton.runtime.interpreter":
            lacking = str(link).removesuffix(" not supported in interpreter mode")
            return Verdict("not_run", reason=f"{NOT_INTERPRETED} {lacking}; try --device sm_90")
    return None


def verdict_on_trouble(emulation: Emulation) -> Verdict | None:
    """No verdict on the subject for what the emulator lacks, and a failure for what it found."""
    if not (trouble := emulation.trouble):
        return None
    if isinstance(trouble, NotEmulatedError):
        return Verdict("not_run", reason=f"{NOT_EMULATED} {trouble}")
    frames = [Frame(file, line, "") for file, line in trouble.statement.lines] if trouble.statement else []
    frame = telling_frame(frames) if frames else None
    message, place = (f"{trouble}{frame.quotation}", frame.place) if frame else (str(trouble), "")
    return Verdict("failed", Mismatch(trouble.kind, "call", message, place, located=True))


def without_backward(message: str) -> Verdict:
    return Verdict("failed", Mismatch("signature", "out", message, "gradient", (_DECLARE_NO_GRADIENTS,)), classes=set())


def lacks_backward(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_NO_DERIVATIVE.search(str(error)))


def mismatch_of(error: BaseException, foreign: bool) -> Mismatch:
    chain, frame = _chain(error), _telling_frame_of(error)
    said = f"{type(error).__name__}: {str(error)[:2000]}".removesuffix(": ")
    wording = re.sub(r"b?float|[\W\d]", "", said)  # whatever the sizes and types that it names
    check = "race" if any(isinstance(link, runtime.RaceError) for link in chain) else "exception"
    strayed = "illegal memory access" in said or stray_behind(error) is not None
    helps = frame.is_theirs or not foreign  # a call that their signature refuses has no frame of theirs
    message = f"{said} (at {frame.place}){frame.quotation}" if helps else said
    hints = (_NO_REFUSAL,) if foreign and isinstance(error, NotImplementedError) else ()
    symptom = f"{wording} at {frame.place}"
    access = f"{wording}{frame.quotation}" if stray_behind(error) and frame.quotation else ""
    return Mismatch(check, "call", message, symptom, hints, located=True, out_of_bounds=strayed, stray_access=access)


def stray_behind(error: BaseException) -> runtime.OutOfBoundsError | None:
    return next((link for link in _chain(error) if isinstance(link, runtime.OutOfBoundsError)), None)


def _telling_frame_of(error: BaseException) -> Frame:
    stack = [entry for link in _chain(error) for entry in traceback.extract_tb(link.__traceback__)]
    return telling_frame([Frame(entry.filename, entry.lineno or 0, entry.name) for entry in reversed(stack)])


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:  # Triton wraps what a kernel raises
        chain.append(cause)
    return chain


def _origin(error: BaseException) -> tuple[FrameType, int]:
    """The innermost frame, and the offset of the instruction that raised."""
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next:
        entry = entry.tb_next
    return entry.tb_frame, entry.tb_lasti


def _belongs_to(subject: Any, frame: FrameType) -> bool:
    """The subject's own package does, and so do the user's files. Any other installed package does not."""
    while isinstance(subject, partial):
        subject = subject.func
    package = _module_of(frame).partition(".")[0]
    if package == str(getattr(subject, "__module__", "")).partition(".")[0]:
        return package not in _NEVER_THEIRS
    place = Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return place.is_theirs and not place.is_installed


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
