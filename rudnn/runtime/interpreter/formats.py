"""Floating-point formats that NumPy lacks. The interpreter stores them as raw bits."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

_FLOAT8 = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5b16: torch.float8_e5m2fnuz,
}
_RAW_NAMES = {kind.name for kind in (tl.bfloat16, *_FLOAT8)}


def is_raw(kind: Any) -> bool:
    return kind.name in _RAW_NAMES


def decode(data: np.ndarray, kind: Any) -> np.ndarray:
    """The numbers that `data` stands for."""
    if not is_raw(kind):
        return data
    if kind.is_bf16():
        return (data.astype(np.uint32) << 16).view(np.float32)
    return torch.from_numpy(data.copy()).view(_FLOAT8[kind]).float().numpy()


def encode(numbers: np.ndarray, kind: Any) -> np.ndarray:
    """The bits of a raw format, rounded to nearest even."""
    values = torch.from_numpy(np.array(numbers, np.float32))
    if kind.is_bf16():
        return values.bfloat16().view(torch.uint16).numpy()
    largest = torch.finfo(_FLOAT8[kind]).max  # a GPU saturates where torch overflows
    return values.clamp(-largest, largest).to(_FLOAT8[kind]).view(torch.uint8).numpy()


def truncate_to_tf32(numbers: np.ndarray) -> np.ndarray:
    return (np.ascontiguousarray(numbers).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
