"""Attention and its gradients in ball arithmetic, on a block small enough to hold all of its scores."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as functional
from torch import Tensor

from rudnn_reference._allowances import FLUSH, half_unit
from rudnn_reference._ball import Ball, accumulate
from rudnn_reference._precision import Precision
from rudnn_reference._weights import Weights, softmax_weights

SMALLEST_TILE = 16


@dataclass(frozen=True, kw_only=True)
class Block:
    """Every tensor has q's rank and broadcasts against the scores, (..., Lq, Lk), along the leading axes."""

    q: Tensor  # (..., Lq, D), already of the full leading shape
    k: Tensor  # (..., Lk, D)
    v: Tensor  # (..., Lk, Dv)
    scale: float
    positions: Tensor  # (..., Lq, 1): the key at which each query sits
    key_lengths: Tensor | None = None  # (..., 1, 1)
    window: tuple[int | None, int | None] = (None, None)
    mask: Tensor | None = None
    bias: Tensor | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # (..., 1, 1)
    sinks: Tensor | None = None  # (..., 1, 1)
    dropout_p: float = 0.0
    dropout_keep: Tensor | None = None
    grad_out: Tensor | None = None  # (..., Lq, Dv)
    grad_lse: Tensor | None = None  # (..., Lq, 1)
    cache_scale: float | None = None  # k and v are float8 values times scales up to this

    @property
    def keys(self) -> Tensor:
        return torch.arange(self.k.shape[-2], device=self.k.device)

    def visible(self) -> Tensor:
        left, right = (math.inf if side is None else side for side in self.window)
        ahead = (self.keys - self.positions).double()
        keep = (ahead >= -left) & (ahead <= right)
        if self.key_lengths is not None:
            keep = keep & (self.keys < self.key_lengths)
        return keep if self.mask is None else keep & self.mask

    def within_lengths(self, keyed: Tensor) -> Tensor:
        """K or V without what lies past `key_lengths`, which may be NaN."""
        return keyed if self.key_lengths is None else keyed.where(self.keys[:, None] < self.key_lengths, 0)


def attend(block: Block, precision: Precision, query_count: int) -> dict[str, Ball]:
    """Results before they are stored. dk, dv and dsinks are still one per query head.

    `query_count` is the number of queries in the whole problem, of which this block may hold a part.
    """
    dtype, key_count = block.q.dtype, block.k.shape[-2]
    q, k, v = map(precision.input, (block.q, block.within_lengths(block.k), block.within_lengths(block.v)))
    if block.cache_scale is not None:
        k, v = _scaled_cache(k, v, precision, dtype)
    scores, cap_slope = _scores(block, q, k, precision)
    weights = _weights(block, scores, precision)
    dropout = _dropout(block, precision)
    out = _weighted_mean(weights, dropout, v, precision, dtype)
    if block.cache_scale is not None:
        out = _scaled_late(out, weights.count, block.cache_scale)
    results = {"out": out, "lse": weights.lse}
    if block.grad_out is None:
        return results

    grad_out = precision.input(block.grad_out)
    recomputed = precision.intermediate(weights.recomputed, dtype, 2)
    p, p_sink = recomputed[..., :key_count], recomputed[..., key_count:]
    dropped = precision.operand(p if dropout is None else p * dropout, dtype)
    results["dv"] = accumulate(torch.matmul, dropped.mT, grad_out, terms=query_count)

    dp = grad_out @ v.mT
    dp = precision.intermediate(dp if dropout is None else dp * dropout, dtype, 2)
    # Flash kernels take each row's mean of dP from the stored output, and eager code from the weights.
    delta = _row_dot(precision.intermediate(grad_out, dtype), out.stored(dtype)).either(_row_dot(p, dp))
    delta = precision.intermediate(delta, dtype)
    if block.grad_lse is not None:
        delta = delta - Ball.exact(block.grad_lse)
    if block.sinks is not None:
        results["dsinks"] = precision.intermediate(-p_sink * delta, dtype, 2).sum(-2, keepdim=True)
    ds = precision.intermediate(p * (dp - delta), dtype, 3)
    if dtype != torch.float32:
        ds = _with_autograd_errors(ds, weights.shares[..., :key_count], dp.top.maximum(delta.top), precision, dtype)
    if block.bias is not None:
        results["dbias"] = ds.rounded(dtype).sum_to(block.bias.shape)

    pull = p.mid
    if cap_slope is not None:
        ds, pull = precision.intermediate(ds * cap_slope, dtype, 2), pull * cap_slope.mid
    # The scale may come before or after dS is rounded. Whichever way makes dS smaller loses more to underflow.
    early, late = (block.scale, 1.0) if abs(block.scale) < 1 else (1.0, block.scale)
    ds, pull = precision.operand(precision.intermediate(ds * early, dtype), dtype), pull * early
    dk = accumulate(torch.matmul, ds.mT, q, terms=query_count)
    # delta's error is common to a row, so it moves dQ along the weighted mean of K, in which signs cancel.
    apart = _narrowed(ds, pull.abs() * delta.rad, pull.square() * delta.var)
    mean_key = pull @ k.mid
    dq = accumulate(torch.matmul, apart, k, terms=weights.count)
    dq = dq.widened(mean_key.abs() * delta.rad, mean_key.square() * delta.var)
    return results | {"dq": precision.intermediate(dq, dtype) * late, "dk": precision.intermediate(dk, dtype) * late}


def _scaled_cache(k: Ball, v: Ball, precision: Precision, dtype: torch.dtype) -> tuple[Ball, Ball]:
    """A scale may meet the cache's values in float32. Only the relaxed class lets it, or that product, be rounded more.

    `_scores` rounds K. A cache has few distinct values, so V's roundings are not independent, and may lean.
    """
    k, v = k.rounded(torch.float32), precision.intermediate(v.rounded(torch.float32), dtype, 2)
    return k, replace(v, drift=v.drift + half_unit(precision.held_in(dtype)))


def _scaled_late(total: Ball, terms: int | Tensor, scale: float) -> Ball:
    """Or it may meet the sum of `terms` products, and then magnifies those that were flushed to zero."""
    return total.rounded(torch.float32).widened(torch.full_like(total.mid, FLUSH * scale) * terms)


def _scores(block: Block, q: Ball, k: Ball, precision: Precision) -> tuple[Ball, Ball | None]:
    """The scores without their bias, and the softcap's derivative."""
    dtype, cap_slope = block.q.dtype, None
    scores = precision.intermediate(q * block.scale, dtype) @ precision.intermediate(k, dtype).mT
    if block.cache_scale is not None:
        scores = _scaled_late(scores, q.shape[-1], block.cache_scale * abs(block.scale))
    scores = precision.intermediate(scores, dtype, 2)
    if block.softcap is not None:
        squashed = precision.intermediate(precision.intermediate(scores * (1 / block.softcap), dtype).tanh(), dtype)
        scores = precision.intermediate(squashed * block.softcap, dtype)
        if block.grad_out is not None:
            cap_slope = Ball.exact(squashed.mid.new_ones(())) - squashed * squashed
    if block.alibi_slopes is not None:
        penalty = Ball.exact(block.alibi_slopes) * Ball.exact((block.positions - block.keys).abs())
        # Either term may change base on its own before they meet.
        scores = scores.rounded(torch.float32, 2) - precision.intermediate(penalty.rounded(torch.float32, 2), dtype)
    return scores, cap_slope


def _weights(block: Block, scores: Ball, precision: Precision) -> Weights:
    """A sink is one more key, the last, whose score is all bias."""
    keep, bias = block.visible(), block.bias
    if block.sinks is not None:
        given = scores.mid.new_zeros(()) if bias is None else bias.double()
        bias = torch.cat([given.expand(scores.shape), block.sinks.double().expand(*scores.shape[:-1], 1)], -1)
        keep = functional.pad(keep.expand(scores.shape), (0, 1), value=True)
        scores = scores.map(lambda part: functional.pad(part, (0, 1)))
    return softmax_weights(scores, bias, keep, precision.held_in(block.q.dtype))


def _dropout(block: Block, precision: Precision) -> Ball | None:
    """What each weight is multiplied by."""
    if block.dropout_keep is None:
        return None
    one, share = Ball.constant(1.0, block.q.device), Ball.constant(block.dropout_p, block.q.device)
    factor = precision.intermediate(one / (one - share), block.q.dtype, 2)
    return factor.where(block.dropout_keep & (block.dropout_p < 1))


def _weighted_mean(weights: Weights, dropout: Ball | None, v: Ball, precision: Precision, dtype: torch.dtype) -> Ball:
    key_count = v.shape[-2]
    p = weights.shares[..., :key_count]
    moved, sway = p.rad, weights.sway[..., :key_count]
    sway_squared = sway
    if dropout is not None:
        p, moved = p * dropout, moved * dropout.mid
        sway, sway_squared = sway * dropout.mid, sway * dropout.mid.square()
    p = precision.operand(precision.intermediate(p, dtype, 2), dtype)
    out = accumulate(torch.matmul, _narrowed(p, moved), v, terms=weights.count)
    # However wrong the scores are, the output is still a mean of V: only V's spread about it counts.
    # Cauchy-Schwarz turns Σ sway · |v − out| into matrix products.
    total = weights.sway.sum(-1, keepdim=True)
    squares = sway_squared @ v.mid.square() + total * out.mid.square()
    cancellation = squares * (key_count * torch.finfo(torch.float64).eps)
    spread = (squares - 2 * out.mid * (sway @ v.mid)).clamp(min=0) + cancellation
    from_scores = torch.minimum((total * spread).sqrt(), moved @ v.mid.abs())
    return out.widened(from_scores, torch.zeros_like(from_scores)) * weights.normaliser


def _with_autograd_errors(ds: Ball, p: Ball, dp_size: Tensor, precision: Precision, dtype: torch.dtype) -> Ball:
    """What autograd adds to dS when it differentiates a forward pass that rounds P.

    It rounds dP to P's type. A row of dS then no longer sums to 0, and unless the running maximum is detached,
    the remainder lands on the key that holds that maximum.
    """
    once = Ball.exact(p.mid * dp_size).rounded(dtype)
    roundings = 2 if precision.name == "strict" else 4
    tile_ends = (torch.arange(p.shape[-1], device=p.mid.device) | (SMALLEST_TILE - 1)).clamp(max=p.shape[-1] - 1)
    may_lead = p.top >= (p.mid - p.rad).cummax(-1).values[..., tile_ends]
    tied_with_earlier = p.mid == functional.pad(p.mid, (1, 0)).cummax(-1).values[..., :-1]
    share = roundings * (may_lead & ~tied_with_earlier & (p.mid > 0))
    # At strict, σ leaves the remainder out: counted on every key that may lead, it would swamp the true errors.
    var = once.var + share * once.var.sum(-1, keepdim=True) * (precision.name == "relaxed")
    return ds.widened(once.rad + share * once.rad.sum(-1, keepdim=True), var)


def _row_dot(left: Ball, right: Ball) -> Ball:
    return accumulate(lambda one, two: (one * two).sum(-1, keepdim=True), left, right, terms=left.shape[-1])


def _narrowed(ball: Ball, rad: Tensor, var: Tensor | float = 0.0) -> Ball:
    """Take out a part of the error, which the caller then accounts for more closely."""
    return Ball(ball.mid, (ball.rad - rad).clamp(min=0), (ball.var - var).clamp(min=0), ball.drift)
