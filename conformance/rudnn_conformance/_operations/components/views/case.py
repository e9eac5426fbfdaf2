"""One case of the views."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance.suite import Case, Layout, Trial

ROLES = ("TensorQuery", "TensorKey", "TensorValue", "TensorMask", "TensorOutput")


@dataclass(frozen=True, kw_only=True)
class ViewCase(Case):
    probe: Literal["vectors", "matrices"] = "vectors"
    role: str = "TensorQuery"
    shape: tuple[int, ...] = (1, 1)
    layout: Layout = CONTIGUOUS
    repeats: int = 0  # the length of one more axis in front, with stride 0
    data_type: str = ""  # of the tensor, if not the case's type
    fixed_width: bool = False
    tiles_only: bool = False  # the argument comes from `tile_state`
    descriptor: bool = False  # ask for one; the layout may not permit it
    tile: tuple[int, int] = (8, 16)
    storage: str = "dense"  # or "packed", "columns", "grouped" or "paged"

    def tensor(self, trial: Trial, name: str, writable: bool = False) -> Tensor:
        """No element is 0 unless it is boolean, so that one cannot be mistaken for padding."""
        dtype, values = getattr(torch, self.data_type or self.dtype), trial.values.normal(name, self.shape)
        if not dtype.is_floating_point:
            values = values > 0 if dtype == torch.bool else trial.values.integers(name, self.shape, 1, 126)
        return trial.place(name, values, self.layout, dtype=dtype, writable=writable)
