"""Where a subject runs: on a GPU, in the interpreter, or compiled for a GPU and emulated."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import triton

from rudnn import runtime
from rudnn_conformance._cases.settings import DEVICES, EMULATED, RunSettings
from rudnn_conformance._devices.emulator import Emulation, emulating
from rudnn_conformance._devices.pretend import pretend_gpu
from rudnn_conformance.history import Evidence


def resolve_device(name: str, *, own_kernels: bool = True) -> str:
    """Asking for a GPU that is not there is an error: a runner that has lost its GPU must not turn green.

    So is a GPU that is too old, if rudnn's `own_kernels` are to run on it.
    """
    name = str(name)
    if name not in ("auto", *DEVICES):
        raise ValueError(f"device got {name!r}; accepted are auto, {', '.join(DEVICES)}")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("the device cuda was asked for, but torch finds no GPU")
    if name in EMULATED and triton.knobs.runtime.interpret:
        raise ValueError(f"the device {name} runs compiled kernels, which TRITON_INTERPRET rules out: unset it")
    device = name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if own_kernels and device == "cuda":
            runtime.target_of(torch.device(device))
    except runtime.UnsupportedGpuError as error:
        raise ValueError(f"{error}; --device cpu needs no GPU") from error
    return device


def gpu_name(device: str) -> str | None:
    return torch.cuda.get_device_name() if device == "cuda" else None


def evidence_of(device: str) -> Evidence:
    return "emulator" if device in EMULATED else "gpu" if device == "cuda" else "interpreter"


def describe(device: str) -> str:
    if device in EMULATED:
        return f"on the CPU, with Triton kernels compiled for {device} and emulated"
    return f"on {gpu_name(device)}" if device == "cuda" else "on the CPU, with Triton kernels interpreted"


@contextmanager
def kernels_on(settings: RunSettings, seed: int = 0) -> Iterator[Emulation]:
    """Send Triton's launches to the run's device. What this yields stays empty unless they are emulated.

    Where that is not a GPU, someone else's code is shown a pretend one, and its masked loads get zeros.
    """
    is_pretended = settings.foreign and settings.device != "cuda"
    with (
        _launches_on(settings, seed) as emulation,
        pretend_gpu() if is_pretended else nullcontext(),
        runtime.zero_filling() if is_pretended else nullcontext(),
    ):
        yield emulation


@contextmanager
def _launches_on(settings: RunSettings, seed: int) -> Iterator[Emulation]:
    if settings.device in EMULATED:
        # `rudnn compile` puts rudnn's own kernels through ptxas. Beside a GPU, whole builds serve both.
        with emulating(settings.device, seed=seed, assemble=settings.foreign or torch.cuda.is_available()) as emulation:
            yield emulation
    else:
        with runtime.checked_interpreter() if settings.device == "cpu" else nullcontext():
            yield Emulation()
