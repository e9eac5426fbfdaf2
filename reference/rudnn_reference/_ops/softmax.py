"""The model of `rudnn.softmax`."""

import math

import torch
from torch import Tensor

from rudnn_reference._allowances import STEP, underflow
from rudnn_reference._ball import Ball
from rudnn_reference._precision import STRICT, Precision
from rudnn_reference._weights import LARGEST_USABLE_LSE, softmax_weights


def softmax(
    x: Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    precision: Precision = STRICT,
    grad_out: Tensor | None = None,
) -> dict[str, Ball]:
    """The softmax of x · scale along `dim`, over the entries that `mask` marks True, as "out"; with `grad_out`, "dx".

    A row with nothing visible gives zeros. Rows are independent, so a sample of them can be checked by itself.
    """
    scores, held_in = _scores(x, dim, scale, mask), precision.held_in(x.dtype)
    weights = softmax_weights(_rounding_of_exponents(scores, scale, held_in), scores).normalised
    balls = {"out": _result(weights, precision, x.dtype)}
    if grad_out is not None:
        upstream = Ball.exact(_rows(grad_out, dim))
        balls["dx"] = _gradient(scores, balls["out"], upstream, scale, precision, x.dtype).stored(x.dtype)
    return {name: ball.map(lambda part: part.movedim(-1, dim).reshape(x.shape)) for name, ball in balls.items()}


def row_sums(
    x: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None, precision: Precision = STRICT
) -> Ball:
    """The exact sum of each row of a correct softmax: 1 or 0, whatever errors the scores had."""
    scores, held_in = _scores(x, dim, scale, mask), precision.held_in(x.dtype)
    weights = softmax_weights(None, scores)
    # All that is left are the errors made after the sum was taken, as by exp(score − log-sum-exp).
    size = weights.lse.top.nan_to_num(0, 0).clamp(max=LARGEST_USABLE_LSE)
    logits = -weights.shares.mid.log().nan_to_num(0, 0, 0)
    slack = STEP * (2 * size + weights.count / 4 + 16) + logits * torch.finfo(held_in).eps
    shares = Ball.exact(weights.shares.mid).widened(weights.shares.mid * slack.expm1())
    out = _result(shares * weights.normaliser, precision, x.dtype)
    # A weight that its score's error moved is rounded where it landed, so only its relative error is known.
    rad = out.rad.sum(-1) + torch.finfo(x.dtype).eps / 2 * (weights.count[..., 0] > 0)
    return Ball.exact(out.mid.sum(-1)).widened(rad)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return torch.atleast_1d(tensor.detach()).movedim(dim, -1)


def _scores(x: Tensor, dim: int, scale: float, mask: Tensor | None) -> Tensor:
    scores = x.double() * scale
    return _rows(scores if mask is None else scores.where(mask, -math.inf), dim)


def _result(weights: Ball, precision: Precision, dtype: torch.dtype) -> Ball:
    """Eager code rounds the exponentials, their sum and its reciprocal; the first also shows in the sum."""
    return precision.intermediate(weights, dtype, 4).stored(dtype)


def _rounding_of_exponents(scores: Tensor, scale: float, held_in: torch.dtype) -> Ball | None:
    """Zero, give or take what eager code loses by writing x · scale and its distance from the maximum to `held_in`."""
    if held_in == torch.float32 or not scores.numel():
        return None
    peak = scores.amax(-1, keepdim=True)
    rounded = peak - scores + math.log(scores.shape[-1])  # as a log-softmax holds it
    if scale != 1:
        rounded = rounded + (scores.abs() + peak.abs()) * (scores != peak)
    return Ball.exact(torch.zeros_like(scores)).widened(rounded.nan_to_num(0, 0) * (torch.finfo(held_in).eps / 2))


def _gradient(
    scores: Tensor, out: Ball, upstream: Ball, scale: float, precision: Precision, dtype: torch.dtype
) -> Ball:
    """scale · out · (upstream − Σ upstream · out), from the stored output, with or without multiplying out."""
    if not out.mid.numel():
        return out
    heaviest = out.mid.amax(-1, keepdim=True)
    weighted = precision.intermediate(out * upstream, dtype, 2)
    mean = precision.intermediate(weighted.sum(-1, keepdim=True), dtype)
    if precision.name == "strict":
        return (out * (upstream - mean)).either(_apart(out, upstream, mean, STRICT, dtype)) * scale

    # Autograd works on exponentials not yet divided by their sum, so it holds gradients scaled by the heaviest weight.
    lost = (underflow(dtype) / heaviest).nan_to_num(0, 0)
    count = out.shape[-1]
    mean = mean.widened(lost * (2 * count + 2), lost.square() * ((2 * count + 2) / 3))
    gradient = (out * (upstream - mean)).either(_apart(out, upstream, mean, precision, dtype))
    gradient = precision.intermediate(gradient, dtype, 2)
    # It also follows the maximum that was subtracted, whose gradient is the row's sum: zero, but for these errors.
    # Equal maxima share that, or the first takes it all.
    at_peak = (scores == scores.amax(-1, keepdim=True)) & (heaviest > 0)
    share = (at_peak / at_peak.sum(-1, keepdim=True).clamp(min=1)).where(at_peak.cumsum(-1) > 1, at_peak.double())
    residue = gradient.sum(-1, keepdim=True)
    gradient = gradient.widened(residue.rad * share, (residue.var + mean.var) * share.square())
    return precision.intermediate(gradient * scale, dtype, int(scale != 1))


def _apart(out: Ball, upstream: Ball, mean: Ball, precision: Precision, dtype: torch.dtype) -> Ball:
    """out · upstream − out · mean. Both terms use the same `out`, so its error scales only their difference."""
    same = Ball.exact(out.top)
    first, second = (precision.intermediate(same * factor, dtype) for factor in (upstream, mean))
    difference, gap = first - second, upstream.mid - mean.mid
    return Ball(out.mid * gap, difference.rad + out.rad * gap.abs(), difference.var + out.var * gap.square(), out.drift)
