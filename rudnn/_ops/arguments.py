"""Checks and conventions that every public function applies to its arguments."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_FLOAT32_MAX = torch.finfo(torch.float32).max

MaybeTensor = TypeVar("MaybeTensor", torch.Tensor, torch.Tensor | None)


def require_tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOAT_TYPES, device: torch.device | None = None
) -> None:
    """`value` must be a dense tensor of one of `dtypes`, and on `device` if that is given."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if value.dtype not in dtypes:
        accepted = " or ".join(dict.fromkeys([str(dtype) for dtype in dtypes]))
        raise TypeError(f"{name} must be {accepted}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, got {value.device}")
    if forward_ad.unpack_dual(value).tangent is not None:  # torch would silently give a tangent of zeros
        raise NotImplementedError(f"{name} has a tangent, but rudnn does not support forward-mode differentiation")


def is_dtensor(value: Any) -> bool:
    """Without importing torch.distributed.tensor, which calls on plain tensors have no need of."""
    return type(value) is not torch.Tensor and isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def require_broadcast(name: str, shape: Sequence[int], target: Sequence[int], meaning: str) -> None:
    fits = len(shape) <= len(target)
    for size, full in zip(reversed(shape), reversed(target), strict=False):
        fits = fits and (size == full or size == 1)
    if not fits:
        raise ValueError(f"{name} must broadcast to {meaning} = {tuple(target)}, got shape {tuple(shape)}")


def require_number(name: str, value: Any) -> None:
    """`value` must be a Python number that float32 can hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not abs(value) <= _FLOAT32_MAX:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite in float32, got {value}")


def autocast(tensor: MaybeTensor) -> MaybeTensor:
    """The tensor as torch's autocast would hand it to a matrix product. Anything else is left for the checks."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in FLOAT_TYPES:
        return tensor
    device = tensor.device.type
    if device in ("cuda", "cpu") and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
