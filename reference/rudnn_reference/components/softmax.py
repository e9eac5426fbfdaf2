"""Per-row values, and the running state of an online softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rudnn_reference._allowances import STEP
from rudnn_reference._ball import Ball


class RowWise:
    """One value per row of a tile."""

    def __init__(self, values: Tensor | Ball) -> None:
        self.values = values if isinstance(values, Ball) else Ball.exact(values.cpu())


@dataclass(frozen=True)
class SoftmaxState:
    """Each row's largest score so far, and its sum of exp(unit · (score − maximum))."""

    maximum: RowWise
    total: RowWise
    unit: float

    @staticmethod
    def new(rows: int, unit: float = 1.0) -> SoftmaxState:
        return SoftmaxState(RowWise(torch.full((rows,), -math.inf)), RowWise(torch.zeros(rows)), unit)

    def rescale(self, maximum: RowWise) -> RowWise:
        """The factor that takes sums from this state's maximum to a new one; 1 while a row has nothing visible."""
        factor = ((self.maximum.values - maximum.values) * self.unit).exp()
        return RowWise(factor.where(maximum.values.mid != -math.inf, 1))

    def log_sum_exp(self) -> RowWise:
        """In base e, and −inf for a row with nothing visible."""
        total = self.total.values
        moved = -(-total.rad / total.mid).clamp(min=-1).log1p()
        logarithm = Ball(total.mid.log(), moved, total.var / total.mid.square())
        # GPUs take the logarithm in base 2, with an error that does not shrink near 1.
        logarithm = logarithm.widened(STEP * (2 + 2 * logarithm.mid.abs()))
        return RowWise((self.maximum.values * self.unit + logarithm).where(total.mid != 0, -math.inf))
