"""Correct attention functions, each with arithmetic of its own."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from rudnn_conformance._operations.shared.faults import softmax_or_zeros

# From (q, k, v, bias, scale, input type) to the output. Heads are repeated, and hidden keys have a bias of −inf.
Core = Callable[[Tensor, Tensor, Tensor, Tensor, float, torch.dtype], Tensor]


def _attention(
    core: Core,
    working: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Operands are widened before they are broadcast, so that their gradients are summed before they are rounded."""
    if dropout_p:
        raise NotImplementedError("dropout")
    q, k, v = query.to(working), key.to(working), value.to(working)
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // max(each.shape[-3], 1), -3) for each in (k, v))
    bias = q.new_zeros(q.shape[-2], k.shape[-2])
    if is_causal:
        bias = torch.full_like(bias, -math.inf).triu(1)
    if attn_mask is not None:
        bias = bias.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else bias + attn_mask.to(working)
    return core(q, k, v, bias, q.shape[-1] ** -0.5 if scale is None else scale, query.dtype).to(query.dtype)


def _textbook(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, _: torch.dtype) -> Tensor:
    return softmax_or_zeros(q @ k.mT * scale + bias) @ v


def _eager(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Scores and weights are held in the input type, and so are their gradients."""
    scores = ((q * scale).to(dtype).float() @ k.mT).to(dtype).float()
    return softmax_or_zeros(scores + bias).to(dtype).float() @ v


def _split_keys(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, _: torch.dtype) -> Tensor:
    """Three interleaved shares of the keys in base 2, each normalised by a reciprocal and then merged."""
    scores = (k @ q.mT).mT * scale + bias
    if not k.shape[-2]:
        return scores @ v
    parts = []
    for first in range(min(k.shape[-2], 3)):
        share = scores[..., first::3]
        peak = share.detach().amax(-1, keepdim=True)
        powers = ((share - peak.nan_to_num(neginf=0.0)) * math.log2(math.e)).exp2()
        total = powers.sum(-1, keepdim=True)
        parts.append((peak, total, powers @ v[..., first::3, :] * total.masked_fill(total == 0, 1).reciprocal()))
    peaks, totals, outputs = (torch.stack(column) for column in zip(*parts, strict=True))
    shares = totals * (peaks - peaks.amax(0).nan_to_num(neginf=0.0)).exp()
    total = shares.sum(0)
    return (shares * outputs).sum(0) / total.masked_fill(total == 0, 1)


EAGER = partial(_attention, _eager, torch.float32)
CORRECT: dict[str, Callable[..., Tensor]] = {
    "torch's math backend": sdpa_kernel(SDPBackend.MATH)(functional.scaled_dot_product_attention),
    "attention in float64": partial(_attention, _textbook, torch.float64),
    "attention over split keys in base 2": partial(_attention, _split_keys, torch.float32),
    "eager attention in the input type": EAGER,
}
