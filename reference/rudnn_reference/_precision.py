"""Precision classes: which roundings a correct implementation may make."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rudnn_reference._ball import Ball

TF32_UNIT = 2.0**-10  # a whole unit of its ten fraction bits: operands may be truncated, not rounded


@dataclass(frozen=True)
class Precision:
    """strict: everything is float32 but the operands of a product and the results.

    relaxed: values on the way may also be rounded to the input type, as eager code does. Running sums stay float32.
    tf32: float32 operands of a product may lose all but ten fraction bits. It is allowed only where declared.
    """

    name: Literal["strict", "relaxed"] = "strict"
    tf32: bool = False

    def __post_init__(self) -> None:
        if self.name not in ("strict", "relaxed"):
            raise ValueError(f'a precision class is "strict" or "relaxed", not {self.name!r}')
        if not isinstance(self.tf32, bool):
            raise TypeError(f"tf32 must be True or False, not {self.tf32!r}")

    def input(self, tensor: Tensor) -> Ball:
        """An argument as the operand of a product."""
        return self._cut(Ball.exact(tensor), tensor.dtype)

    def operand(self, ball: Ball, dtype: torch.dtype) -> Ball:
        """A computed value as the operand of a product whose inputs are of type `dtype`."""
        return self._cut(ball, dtype) if dtype == torch.float32 else ball.rounded(dtype)

    def held_in(self, dtype: torch.dtype) -> torch.dtype:
        """The narrowest type in which values on the way may be held."""
        return dtype if self.name == "relaxed" else torch.float32

    def intermediate(self, ball: Ball, dtype: torch.dtype, times: int = 1) -> Ball:
        """A value that eager code writes to a tensor of the input type, `times` over."""
        return ball if self.held_in(dtype) == torch.float32 else ball.rounded(dtype, times)

    def _cut(self, ball: Ball, dtype: torch.dtype) -> Ball:
        if self.tf32 and dtype == torch.float32:
            return ball.widened(ball.top * TF32_UNIT, drift=TF32_UNIT / 2)
        return ball


STRICT = Precision("strict")
