"""What linear and conv2d share: a float32 sum of products, which is exact on small integers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rudnn_reference._allowances import underflow
from rudnn_reference._ball import Ball, accumulate
from rudnn_reference._precision import Precision

_LARGEST_SMALL_INTEGER = 2**11  # whole in TF32 too
_LARGEST_EXACT_SUM = 2**24


def sum_of_products(
    product: Callable[[Tensor, Tensor], Tensor],
    left: Tensor,
    right: Tensor,
    *,
    terms: int,
    precision: Precision,
    start: Tensor | None = None,
) -> Ball:
    """The accumulator that holds `start + product(left, right)`, each element a sum of at most `terms` products."""
    first = None if start is None else Ball.exact(start)
    total = accumulate(product, precision.input(left), precision.input(right), terms=terms, start=first)
    if not all(_holds_small_integers(operand) for operand in (left, right, start) if operand is not None):
        return total
    size = product(left.detach().double().abs(), right.detach().double().abs())
    return _exact_where(size + (0 if first is None else first.mid.abs()) <= _LARGEST_EXACT_SUM, total.mid, total)


def in_pieces(total: Ball, pieces: Tensor, add: Callable[[Tensor], Tensor], count: int, dtype: torch.dtype) -> Ball:
    """Allow for eager code, which writes `count` pieces of each sum to a tensor of type `dtype` and adds them there.

    `add` takes `pieces`, or any tensor of their shape, to the shape of `total`.
    """
    if dtype == torch.float32:
        return total
    unit = torch.finfo(dtype).eps / 2
    size = add(pieces.abs()) + total.rad
    growth = math.expm1(min(count * unit, 100))
    floor = underflow(dtype) * (size > 0)
    partial_squares = (add(pieces.square()) + total.mid.square() * (count > 1)) / min(count, 2)
    rounded = total.widened(size * growth + floor * count, (partial_squares * unit**2 + floor.square()) * (count / 3))
    return _exact_where((total.rad == 0) & (size <= 1 / unit), total.mid, rounded)


def cast(total: Ball, dtype: torch.dtype) -> Ball:
    """Round to `dtype`. Where `total` is exact, just one value of the type is right."""
    return _exact_where(total.rad == 0, total.mid.to(dtype).double(), total.stored(dtype))


def reshaped(ball: Ball, shape: tuple[int, ...]) -> Ball:
    return ball.map(lambda part: part.reshape(shape))


def _holds_small_integers(tensor: Tensor) -> bool:
    return bool(((tensor == tensor.round()) & (tensor.abs() <= _LARGEST_SMALL_INTEGER)).all())


def _exact_where(exact: Tensor, value: Tensor, otherwise: Ball) -> Ball:
    rest = otherwise.where(~exact)
    return Ball(value.where(exact, rest.mid), rest.rad, rest.var, rest.drift)
