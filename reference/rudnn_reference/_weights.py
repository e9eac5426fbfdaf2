"""Softmax over the last axis in ball arithmetic.

A weight's slack depends on its own score and on the row's maximum, never on the row's largest magnitude.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rudnn_reference._allowances import FLUSH, STEP
from rudnn_reference._ball import Ball

# Up to here one float32 can hold a row's log-sum-exp. Past it, log(sum) drowns in the maximum, and a kernel has to
# keep the two apart, so no error is allowed for it.
LARGEST_USABLE_LSE = 2.0**20
_FLOAT64_UNIT = 2.0**-53
_NO_BOUND = 200.0  # an exponent that is past every type's range, yet squares to a finite float64


@dataclass(frozen=True)
class Weights:
    """One softmax, with its errors kept apart by cause so that each use pays only for those that reach it.

    shares: the weights, moved by errors in the scores. However they move, a row still sums to 1.
    normaliser: 1 for each row, with the error of summing the row and dividing by that sum.
    sway: errors in the scores move a weighted mean by at most Σ sway · |value − mean|.
    recomputed: the weights as a backward pass gets them, exp(score − saved statistics). These need not sum to 1.
    lse: each row's log-sum-exp, −inf if nothing is visible.
    count: the visible keys of each row. Like `normaliser` and `lse`, it keeps the last axis, at size 1.
    """

    shares: Ball
    normaliser: Ball
    sway: Tensor
    recomputed: Ball
    lse: Ball
    count: Tensor

    @property
    def normalised(self) -> Ball:
        return self.shares * self.normaliser


def softmax_weights(
    scores: Ball | None, bias: Tensor | None = None, keep: Tensor | None = None, held_in: torch.dtype = torch.float32
) -> Weights:
    """The softmax of `scores + bias` over the keys that `keep` marks True and that `bias` does not set to −inf.

    `scores` were computed and carry errors. `bias` was given, so equal entries stay equal however they are rounded:
    that is what keeps a row of `finfo.min` tightly bounded. Give at least one of the two.
    `held_in` is the narrowest type in which scores and weights may be held.
    """
    if scores is None:
        assert bias is not None
        scores = Ball.exact(torch.zeros_like(bias))
    if scores.shape[-1] == 0:
        return _no_keys(scores)
    given = scores.mid.new_zeros(()) if bias is None else bias.detach().double()
    visible = (given != -math.inf) & (scores.mid != -math.inf)
    visible = visible if keep is None else visible & keep
    count = visible.sum(-1, keepdim=True).double()
    given = given.where(visible, 0)
    # A bias so large that it swallows the score in float64 does so in every type. That is the answer, not an error.
    scores = scores.where(visible & ~(scores.top < given.abs() * (_FLOAT64_UNIT / 4)))

    peak = (scores.mid + given).where(visible, -math.inf).argmax(-1, keepdim=True)
    anchor, peak_score = given.gather(-1, peak), scores.mid.gather(-1, peak)
    logits = (scores.mid - peak_score) + (given - anchor)
    gap = logits.abs()
    slack, var = _slack(scores, given, anchor, gap, held_in)
    statistics = STEP * (peak_score.abs() + anchor.abs() * (anchor.abs() <= LARGEST_USABLE_LSE))
    # Beside the rounded statistics: exp2 itself, and the rescaling of a running sum each time the maximum grows.
    # That costs EXP_ERROR and a product, three steps of the four that a tile of 16 keys is given.
    slack = slack + (statistics + STEP * (16 + count / 4))
    var = var + (statistics.square() + STEP**2 * (16 + count / 4)) / 3
    logits = logits.where(visible, -math.inf)

    occupied = count > 0
    log_sum, log_high, log_low = (
        (logits + shift).logsumexp(-1, keepdim=True).where(occupied, 0) for shift in (0, slack, -slack)
    )
    spread = torch.maximum(log_high - log_sum, log_sum - log_low)
    logits = logits - log_sum
    mid = logits.exp()
    high = (logits + slack + spread).clamp(max=_NO_BOUND).exp() + FLUSH * visible
    unnormalised = high - mid
    moved = unnormalised.clamp(max=1)
    # The heaviest key gains only what the others lose.
    moved = moved.scatter(-1, peak, moved.gather(-1, peak).minimum(moved.scatter(-1, peak, 0).sum(-1, keepdim=True)))
    # An error common to the row cancels, which halves the sway while errors are small.
    first_order = high * slack + FLUSH * visible
    sway = first_order.where(first_order.sum(-1, keepdim=True) < moved.sum(-1, keepdim=True), moved)

    square = mid.square()
    own_var = square * var
    row_var = own_var.sum(-1, keepdim=True)
    share_var = own_var + square * row_var
    # Scores that all shrink flatten the weights, by as much as the typical key lies below the peak.
    typical_gap = (mid * gap).sum(-1).nan_to_num().mean() if mid.numel() else 0.0
    drift = scores.drift * float(typical_gap) + 2 * STEP

    lse = Ball(anchor + peak_score + log_sum, spread, row_var, scores.drift)
    normaliser = _normaliser(count, lse.mid.abs(), held_in)
    lse = lse.widened(normaliser.rad, normaliser.var)
    return Weights(
        shares=Ball(mid, moved, share_var, drift),
        normaliser=normaliser,
        sway=sway,
        recomputed=Ball(mid, unnormalised, share_var, drift) * normaliser,
        # The logarithm, the way from base 2 to base e, and the sum with the maximum.
        lse=lse.widened(2 * STEP * (lse.top + log_sum)).where(occupied, -math.inf),
        count=count,
    )


def _slack(scores: Ball, bias: Tensor, anchor: Tensor, gap: Tensor, held_in: torch.dtype) -> tuple[Tensor, Tensor]:
    """Bound and variance of each exponent's error, apart from a shift of the whole row.

    `anchor` is the bias of the row's heaviest key, and `gap` the distance below that key's score.
    """
    size, bias_size = scores.top, bias.abs()
    tied = bias == anchor
    magnitude = size + 2 * bias_size + anchor.abs() + gap
    slack, var = scores.rad + STEP * gap, scores.var
    for unit in (STEP,) if held_in == torch.float32 else (STEP, torch.finfo(held_in).eps / 2):
        # Adding the bias, changing base and subtracting the maximum each round. But where the sum rounds to the
        # anchor itself, all that can be lost is the score.
        lost = size.where(tied & (size <= bias_size * (unit / 8)), unit * magnitude)
        slack, var = slack + lost, var + lost.square() / 6
    return slack, var


def _normaliser(count: Tensor, lse_size: Tensor, held_in: torch.dtype) -> Ball:
    one = Ball.exact(torch.ones_like(count))
    summed = one.widened((count + 4) * STEP, (count / 12 + 2) * STEP**2, drift=STEP)
    # Split keys are merged with the weights exp(part's LSE − LSE), which sum to 1 only as well as the LSE is rounded.
    summed = summed.widened((STEP * lse_size).where(lse_size <= LARGEST_USABLE_LSE, 0))
    return summed if held_in == torch.float32 else summed.rounded(held_in)


def _no_keys(scores: Ball) -> Weights:
    count = scores.mid.new_zeros((*scores.shape[:-1], 1))
    return Weights(scores, Ball.exact(count + 1), scores.mid, scores, Ball.exact(count - math.inf), count)
