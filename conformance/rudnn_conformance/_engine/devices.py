"""Which device a run uses."""

import torch

from rudnn._runtime import UnsupportedGpuError, target_of
from rudnn_conformance.history import Evidence


def resolve_device(name: str, *, own_kernels: bool = True) -> str:
    """Asking for a GPU that is not there is an error: a runner that has lost its GPU must not turn green.

    So is a GPU that is too old, if rudnn's `own_kernels` are to run on it.
    """
    name = str(name)
    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device got {name!r}; accepted are auto, cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("the device cuda was asked for, but torch finds no GPU")
    device = "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"
    try:
        if own_kernels:
            target_of(torch.device(device))
    except UnsupportedGpuError as error:
        raise ValueError(f"{error}; --device cpu needs no GPU") from error
    return device


def gpu_name(device: str) -> str | None:
    return torch.cuda.get_device_name() if device == "cuda" else None


def evidence_of(device: str) -> Evidence:
    return "gpu" if device == "cuda" else "interpreter"
