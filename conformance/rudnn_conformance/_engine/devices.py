"""Which device a run uses."""

import torch

from rudnn_conformance.history import Evidence


def resolve_device(name: str) -> str:
    """Asking for a GPU that is not there is an error: a runner that has lost its GPU must not turn green."""
    name = str(name)
    if name not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device got {name!r}; accepted are auto, cpu, cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("the device cuda was asked for, but torch finds no GPU")
    return "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"


def gpu_name(device: str) -> str | None:
    return torch.cuda.get_device_name() if device == "cuda" else None


def evidence_of(device: str) -> Evidence:
    return "gpu" if device == "cuda" else "interpreter"
