"""Per-row values, and the running state of an online softmax."""

import triton
import triton.language as tl

from rudnn.runtime import Component, Value

LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(float("-inf"))  # a hidden score, and the maximum of a row of them


class RowWise(Component):
    """One value per row of a tile."""

    values: Value


class SoftmaxState(Component):
    """Each row's largest score so far, and its sum of exp(unit · (score − maximum))."""

    maximum: RowWise
    total: RowWise
    unit: Value

    @staticmethod
    @triton.jit
    def new(rows: tl.constexpr, unit: Value = 1.0) -> Value:
        """The state (−inf, 0). `unit` is a positive factor on all scores, which costs nothing when given here."""
        maximum = RowWise(tl.full((rows,), NOTHING, tl.float32))
        return SoftmaxState(maximum, RowWise(tl.zeros((rows,), tl.float32)), tl.cast(unit, tl.float32))

    @triton.jit
    def rescale(self, maximum: Value) -> Value:
        """The factor that takes sums from this state's maximum to a new one; 1 while a row has nothing visible."""
        drop = tl.where(maximum.values == NOTHING, 0.0, self.maximum.values - maximum.values)
        return RowWise(tl.exp2(drop * (self.unit * LOG2_E)))

    @triton.jit
    def log_sum_exp(self) -> Value:
        """In base e, and −inf for a row with nothing visible."""
        return RowWise(tl.fma(self.maximum.values, self.unit, tl.log(self.total.values)))
