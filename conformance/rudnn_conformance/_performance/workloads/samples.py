"""The part of a large tensor that the model checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

Index = tuple[Sequence[int] | None, ...]  # the positions kept along each leading axis; None keeps all


def take(tensor: Tensor, index: Index) -> Tensor:
    tensor = tensor.detach()
    for axis, kept in enumerate(index):
        if kept is not None:
            tensor = tensor.index_select(axis, torch.tensor(kept, device=tensor.device))
    return tensor


def zero_outside(tensor: Tensor, index: Index) -> Tensor:
    """A copy with the same strides."""
    tensor = tensor.clone()
    for axis, kept in enumerate(index):
        if kept is not None:
            others = sorted(set(range(tensor.shape[axis])) - set(kept))
            tensor.index_fill_(axis, torch.tensor(others, dtype=torch.long, device=tensor.device), 0)
    return tensor


def ends(size: int) -> list[int]:
    return sorted({0, size - 1})


def spread(size: int, count: int = 128) -> list[int]:
    """About `count` positions from first to last. The step is odd, so that they fall all over a tile."""
    return sorted({*range(0, size, size // count | 1), size - 1})
