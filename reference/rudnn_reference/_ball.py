"""Midpoint and radius arithmetic. A model gets its error bound by being written in it.

Every operator stands for one float32 step of a correct implementation and widens the radius by what that step may lose.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rudnn_reference._allowances import (
    DIVISION_ERROR,
    ERF_ERROR,
    EXP_ERROR,
    FLUSH,
    LOG_ERROR,
    PRODUCTS_PER_TRUNCATION,
    SIGMOID_ERROR,
    SQRT_ERROR,
    STEP,
    TANH_ERROR,
    half_unit,
    underflow,
)
from rudnn_reference._propagation import errors_after, errors_of_largest, require_rearranged


@dataclass(frozen=True)
class Ball:
    """A tensor of exact values, each with the error that rounding can give it. All tensors are float64, of one shape.

    mid: the exact value.
    rad: no correct implementation is further from `mid` than this.
    var: the squared error to expect if roundings are independent.
    drift: the share of its own size by which a value may be off in one direction, where hardware truncates.

    Start from `Ball.exact(tensor)` and end with `.stored(dtype)`. The other operand of an operator may be a ball, a
    tensor, which is taken as exact, or a Python number, which is rounded to float32 as a kernel's argument is.
    """

    mid: Tensor
    rad: Tensor
    var: Tensor
    drift: float = 0.0

    def __post_init__(self) -> None:
        for name, part in (("mid", self.mid), ("rad", self.rad), ("var", self.var)):
            if (kind := _kind(part)) != torch.float64:
                raise TypeError(f"a ball's {name} must be a float64 tensor, not {kind}; start from Ball.exact(tensor)")

    @staticmethod
    def exact(values: Tensor) -> Ball:
        """Values that carry no error, such as a kernel's inputs."""
        if not isinstance(values, Tensor) or values.is_complex():
            raise TypeError(f"Ball.exact takes a tensor of real numbers, not {_kind(values)}")
        mid = values.detach().double()
        zero = mid.new_zeros(()).expand(mid.shape)
        return Ball(mid, zero, zero)

    @staticmethod
    def constant(value: float, device: torch.device) -> Ball:
        """A Python number as a kernel receives it, in float32."""
        ball = Ball.exact(torch.tensor(value, dtype=torch.float64, device=device))
        return ball if ball.mid.float() == ball.mid else replace(ball.rounded(torch.float32), drift=STEP / 2)

    @staticmethod
    def cat(balls: Sequence[Ball], dim: int) -> Ball:
        mid, rad, var = (torch.cat(part, dim) for part in zip(*((b.mid, b.rad, b.var) for b in balls), strict=True))
        return Ball(mid, rad, var, max(ball.drift for ball in balls))

    @property
    def shape(self) -> torch.Size:
        return self.mid.shape

    @property
    def top(self) -> Tensor:
        """The largest magnitude that an implementation may hold."""
        return self.mid.abs() + self.rad

    @property
    def sigma(self) -> Tensor:
        """The error to expect at most, as a root mean square."""
        return (self.var + (self.drift * self.mid.nan_to_num(0, 0, 0)).square()).sqrt()

    def map(self, move: Callable[[Tensor], Tensor]) -> Ball:
        """Rearrange the elements: `move` may reshape, index, pad with zeros or copy to a device, but not compute."""
        ball = Ball(move(self.mid), move(self.rad), move(self.var), self.drift)
        require_rearranged(self.rad, ball.rad)
        return ball

    def __getitem__(self, index: Any) -> Ball:
        return Ball(self.mid[index], self.rad[index], self.var[index], self.drift)

    @property
    def mT(self) -> Ball:
        return Ball(self.mid.mT, self.rad.mT, self.var.mT, self.drift)

    def where(self, keep: Tensor, otherwise: float = 0.0) -> Ball:
        """Select, which is exact: nothing of an element that is dropped remains, not even a NaN."""
        return Ball(self.mid.where(keep, otherwise), self.rad.where(keep, 0), self.var.where(keep, 0), self.drift)

    def widened(self, rad: Tensor, var: Tensor | None = None, drift: float = 0.0) -> Ball:
        """Add an error of at most `rad`, spread evenly over that range unless `var` says otherwise."""
        total = self.rad + rad
        spread = self.var.addcmul(rad, rad, value=1 / 3) if var is None else self.var + var
        if not math.isfinite(total.sum()):  # an infinity or NaN stays exactly that, and 0 · ∞ is no bound
            finite = self.mid.isfinite()
            total, spread = total.nan_to_num(math.inf, math.inf).where(finite, 0), spread.where(finite, 0)
        return Ball(self.mid, total, spread, self.drift + drift)

    def either(self, other: Ball) -> Ball:
        """Cover two ways to compute the same value."""
        return Ball(self.mid, self.rad.maximum(other.rad), self.var.maximum(other.var), max(self.drift, other.drift))

    def rounded(self, dtype: torch.dtype, times: int = 1) -> Ball:
        """Round to nearest on the way, perhaps while scaled, so that only the relative error is known."""
        return self._relative(half_unit(dtype), underflow(dtype), times)

    def stored(self, dtype: torch.dtype) -> Ball:
        """Round a result to nearest: half a unit in its own last place, or infinity past the type's range.

        A float8 type without infinity saturates. e5m2 saturates on a GPU and overflows in torch, so either passes.
        """
        largest, unit = torch.finfo(dtype).max, half_unit(dtype)
        saturates = dtype.itemsize == 1 and dtype != torch.float8_e5m2
        within = replace(self, mid=self.mid.clamp(-largest, largest)) if saturates else self
        top = within.top
        ball = within.widened((torch.exp2(top.log2().floor()) * unit).maximum(top.clamp(max=underflow(dtype))))
        if saturates:
            return ball
        limit = largest * (1 + unit / 2)
        overflows = (self.mid.abs() - self.rad > limit * (1 + 2 * unit)) & (dtype != torch.float8_e5m2)
        rad = ball.rad.masked_fill((top > limit) & self.mid.isfinite(), math.inf).masked_fill(overflows, 0)
        return Ball(self.mid.where(~overflows, self.mid * math.inf), rad, ball.var, ball.drift)

    def _relative(self, unit: float, floor: float = FLUSH, times: int = 1) -> Ball:
        top = self.top
        once = top.clamp(max=floor).add_(top, alpha=unit)
        if times == 1:
            return self.widened(once)
        return self.widened(once * (times * (1 + unit) ** (times - 1)), once.square() * (times / 3))

    def _operand(self, other: Operand) -> Ball:
        if isinstance(other, Ball):
            return other
        if isinstance(other, Tensor):
            return Ball.exact(other)
        if isinstance(other, Real):
            return Ball.constant(float(other), self.mid.device)
        raise TypeError(f"a ball combines with a ball, a tensor or a real number, not {_kind(other)}")

    def _through(self, function: Callable[[Tensor], Tensor], growth: float = 1.0, from_zero: bool = False) -> Ball:
        parts = errors_after(function, self.mid, self.rad, self.var, self.drift, growth, from_zero)
        return Ball(*parts, self.drift * growth)

    def _approximated(self, relative: float = 0.0, absolute: float = 0.0) -> Ball:
        """Add the error of an approximate instruction, which may lean to one side."""
        top = self.top
        return self.widened(top.clamp(max=FLUSH) + relative * top + absolute, drift=STEP)

    def __neg__(self) -> Ball:
        return replace(self, mid=-self.mid)

    def __add__(self, other: Operand) -> Ball:
        other = self._operand(other)
        total = Ball(self.mid + other.mid, self.rad + other.rad, self.var + other.var, max(self.drift, other.drift))
        return total.rounded(torch.float32)

    def __sub__(self, other: Operand) -> Ball:
        return self + -self._operand(other)

    def __mul__(self, other: Operand) -> Ball:
        other = self._operand(other)
        rad = self.rad * other.top + self.mid.abs() * other.rad
        var = self.var * other.mid.square() + self.mid.square() * other.var
        return Ball(self.mid * other.mid, rad, var, self.drift + other.drift).rounded(torch.float32)

    def __truediv__(self, other: Operand) -> Ball:
        other = self._operand(other)
        mid = self.mid / other.mid
        rad = (self.rad + mid.abs() * other.rad) / (other.mid.abs() - other.rad).clamp(min=0)
        var = (self.var + mid.square() * other.var) / other.mid.square()
        return Ball(mid, rad, var, self.drift + other.drift + STEP)._relative(DIVISION_ERROR)

    def __matmul__(self, other: Ball | Tensor) -> Ball:
        return accumulate(torch.matmul, self, self._operand(other), terms=self.shape[-1])

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Ball:
        return self._operand(other) - self

    def __rtruediv__(self, other: Operand) -> Ball:
        return self._operand(other) / self

    def __rmatmul__(self, other: Tensor) -> Ball:
        return self._operand(other) @ self

    def sum(self, dim: int | tuple[int, ...], keepdim: bool = False) -> Ball:
        """A float32 sum in any order."""
        mid, rad, var, top, squares = (
            part.sum(dim, keepdim) for part in (self.mid, self.rad, self.var, self.top, self.mid.square())
        )
        return _summed(Ball(mid, rad, var, self.drift), top, squares, self.mid.numel() // max(mid.numel(), 1))

    def sum_to(self, shape: Sequence[int]) -> Ball:
        """Undo a broadcast from `shape`, as a gradient does."""
        padded = (1,) * (len(self.shape) - len(shape)) + tuple(shape)
        axes = tuple(axis for axis, size in enumerate(padded) if size != self.shape[axis])
        return (self.sum(axes, keepdim=True) if axes else self).map(lambda part: part.reshape(tuple(shape)))

    def mean(self, dim: int | tuple[int, ...], keepdim: bool = False) -> Ball:
        """A sum divided by the count, or multiplied by its reciprocal."""
        total = self.sum(dim, keepdim)
        return total / (self.mid.numel() // max(total.mid.numel(), 1))

    def amax(self, dim: int | tuple[int, ...], keepdim: bool = False) -> Ball:
        """The largest element, which carries the error of any that may be the largest."""
        return Ball(*errors_of_largest(self.mid, self.rad, self.var, dim, keepdim), self.drift)

    def maximum(self, other: Operand) -> Ball:
        pair = self, self._operand(other)
        shape = torch.broadcast_shapes(*(ball.shape for ball in pair))
        return Ball.cat([ball.map(lambda part: part.expand(1, *shape)) for ball in pair], 0).amax(0)

    def minimum(self, other: Operand) -> Ball:
        return -(-self).maximum(-self._operand(other))

    def abs(self) -> Ball:
        return replace(self, mid=self.mid.abs())

    def square(self) -> Ball:
        """Unlike `x * x`, this knows that both factors have the same error, which matters to `var`."""
        return self._through(torch.square, growth=2).rounded(torch.float32)

    def sqrt(self) -> Ball:
        return self._through(torch.sqrt, growth=0.5, from_zero=True)._approximated(SQRT_ERROR)

    def rsqrt(self) -> Ball:
        """Also as 1 / sqrt(x), the less accurate way."""
        return 1 / self.sqrt()

    def log(self) -> Ball:
        """Also as log2(x) · ln 2, whose error does not shrink as x nears 1."""
        return self._through(torch.log, from_zero=True)._approximated(LOG_ERROR, LOG_ERROR)

    def exp(self) -> Ball:
        """Also as exp2(x · log2 e): the argument is rounded twice more, and exp2 is approximate."""
        slack = (self.rad + STEP * self.top).where(self.mid.isfinite(), 0)
        mid = self.mid.exp()
        var = mid.square() * (self.var + (slack - self.rad).square() / 3)
        return Ball(mid, (self.mid + slack).exp() - mid, var, self.drift + STEP)._relative(EXP_ERROR)

    def tanh(self) -> Ball:
        """Also as 2 · sigmoid(2x) − 1, whose error does not shrink with x."""
        slope = 1 - (self.mid.abs() - self.rad).clamp(min=0).tanh().square()
        ball = Ball(self.mid.tanh(), (self.rad * slope).clamp(max=2), self.var * slope.square(), self.drift + STEP)
        return ball.widened(torch.full_like(self.mid, TANH_ERROR))

    def sigmoid(self) -> Ball:
        """As 1 / (1 + exp(−x)), where the argument is rounded twice on its way to base 2."""
        return self._relative(STEP)._through(torch.sigmoid)._approximated(SIGMOID_ERROR)

    def erf(self) -> Ball:
        return self._through(torch.erf)._approximated(absolute=ERF_ERROR)


Operand = Ball | Tensor | float


def _kind(value: object) -> torch.dtype | str:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def accumulate(
    product: Callable[[Tensor, Tensor], Tensor],
    left: Ball,
    right: Ball,
    *,
    terms: int | Tensor,
    start: Ball | None = None,
) -> Ball:
    """`start` plus a sum of products, accumulated in float32 in any order.

    `product` is any bilinear map that only multiplies and adds, such as a matrix product or a convolution.
    `terms` is the most nonzero products in one element's sum: adding a zero is exact.
    """
    left_size, right_size = left.mid.abs(), right.mid.abs()
    left_square, right_square = left.mid.square(), right.mid.square()
    mid, size, squares = (
        product(left.mid, right.mid),
        product(left_size, right_size),
        product(left_square, right_square),
    )
    rad = var = torch.zeros_like(mid)
    if left.rad.any() or left.var.any():
        rad, var = product(left.rad, right.top), product(left.var, right_square)
    if right.rad.any() or right.var.any():
        rad, var = rad + product(left_size, right.rad), var + product(left_square, right.var)
    if start is not None:
        mid, rad, var = mid + start.mid, rad + start.rad, var + start.var
        size, squares = size + start.mid.abs(), squares + start.mid.square()
    return _summed(Ball(mid, rad, var, left.drift + right.drift), size + rad, squares, terms)


def _summed(total: Ball, size: Tensor, squares: Tensor, terms: int | Tensor) -> Ball:
    """Add the error of summing `terms` numbers whose magnitudes add up to `size` and whose squares to `squares`."""
    steps = terms + 4  # the products' own rounding, a starting value, and float32 emulated by three TF32 products
    rad = steps * (STEP * size + FLUSH * (size > 0))
    # Rounding to nearest grows with the root of the count. Truncation pulls one way, so it grows with the count.
    pull = steps / PRODUCTS_PER_TRUNCATION * (STEP / 2)
    var = (steps * (STEP**2 / 12) + pull**2) * (squares + total.mid.square()) / 2
    most = pull if isinstance(pull, float) else float(pull.max()) if pull.numel() else 0.0
    return total.widened(rad, var, most)
