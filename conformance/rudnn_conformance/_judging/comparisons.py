"""Element by element: a result against exact values, or against a model's bound."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as functional
from torch import Tensor

from rudnn_conformance._judging.verdict import Mismatch
from rudnn_conformance.history import Element, HeatMap, figure, rounded
from rudnn_reference import Ball

Positions = Mapping[int, Sequence[int]]  # of a part of a result: by axis, where each of its indices lies in the whole

_HEAT_CELLS = 64


def signature_mismatch(
    name: str, got: Any, shape: torch.Size | None = None, dtype: torch.dtype | None = None
) -> Mismatch | None:
    if not isinstance(got, Tensor):
        return Mismatch("signature", name, f"{name} is a {type(got).__name__}, expected a tensor", "type")
    if shape is not None and got.shape != shape:
        return Mismatch("signature", name, f"{name} has shape {[*got.shape]}, expected {[*shape]}", "shape")
    if dtype is not None and got.dtype != dtype:
        return Mismatch("signature", name, f"{name} has type {got.dtype}, expected {dtype}", "dtype")
    return None


def exact_mismatch(name: str, got: Tensor, expected: Tensor, check: str) -> Mismatch | None:
    """±0 are equal, and so are all NaNs."""
    expected = expected.to(got.device)
    if got.is_floating_point() or expected.is_floating_point():
        got, expected = got.double(), expected.double()
    wrong = ~_equal(got, expected)
    if not wrong.any():
        return None
    distance = (got.double() - expected.double()).abs().nan_to_num(math.inf)
    return worst_mismatch(check, name, got, expected, torch.where(wrong, 2 + distance, 0.0))


def error_ratios(got: Tensor, ball: Ball) -> Tensor:
    """Error / bound for each element: infinite for a NaN that the model does not give."""
    values = got.to(ball.mid)
    ratios = ((values - ball.mid).abs() / ball.rad.abs()).nan_to_num(math.inf, math.inf)  # a radius may be −0
    largest = torch.finfo(got.dtype).max if got.is_floating_point() else math.inf
    may_overflow = values.isinf() & (ball.mid * values.sign() + ball.rad > largest)
    return ratios.masked_fill(_equal(values, ball.mid) | may_overflow, 0)


def count_wide(ball: Ball) -> int:
    """How many elements have a bound above every value of their tensor, so that any plausible result passes."""
    peak = float(ball.mid.nan_to_num(0, 0, 0).abs().max()) if ball.mid.numel() else 0.0
    all_zero = peak < 2.0**-40  # up to the model's own rounding; any finite bound then says something
    return int((ball.rad.expand_as(ball.mid) > (1.0 if all_zero else peak)).sum())


def relative_rms_error(got: Tensor, ball: Ball) -> float | None:
    finite = ball.mid.isfinite()
    ratio = float((got.to(ball.mid) - ball.mid)[finite].norm() / ball.mid[finite].norm())
    return ratio if math.isfinite(ratio) else None


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def worst_mismatch(
    check: str, name: str, got: Tensor, exact: Tensor | Ball, ratios: Tensor, positions: Positions | None = None
) -> Mismatch | None:
    """The element with the largest error / bound, if that is above 1."""
    if not (ratios > 1).any():
        return None
    expected, bound = (exact.mid, exact.rad) if isinstance(exact, Ball) else (exact, None)
    index = tuple(int(position) for position in np.unravel_index(int(ratios.argmax()), ratios.shape))
    radius = 0.0 if bound is None else float(bound.expand_as(ratios)[index])
    in_whole = list(index)
    for axis, whole in (positions or {}).items():
        in_whole[axis] = whole[index[axis]]
    worst = Element(tuple(in_whole), float(got[index]), float(expected[index]), radius)
    message = f"{name}{in_whole or ''}: got {worst.got:.9g}, expected {worst.expected:.9g}"
    message += " exactly" if bound is None else f", bound {radius:.3g} (error / bound {figure(float(ratios[index]))})"
    message += f"; {int((ratios > 1).sum())} of {ratios.numel()} elements are wrong"
    symptom = "" if math.isfinite(worst.got) else "not finite"
    title = f"{name}[{', '.join([*map(str, in_whole[:-2]), ':', ':'])}]" if ratios.ndim > 2 else name
    return Mismatch(check, name, message, symptom, worst=worst, heat_map=_heat_map(ratios[index[:-2]], title))


def _heat_map(ratios: Tensor, title: str) -> HeatMap:
    ratios = torch.atleast_2d(ratios)
    rows, cols = ratios.shape
    # A cell's sides are powers of two, so that none straddles a tile's edge.
    high, wide = (1 << (math.ceil(size / _HEAT_CELLS) - 1).bit_length() for size in (rows, cols))
    pooled = functional.max_pool2d(ratios[None], (high, wide), ceil_mode=True)[0]
    cells = tuple(tuple(rounded(cell) if cell > 1 else round(cell, 2) for cell in row) for row in pooled.tolist())
    return HeatMap(cells, (rows, cols), (high, wide), title=title)
