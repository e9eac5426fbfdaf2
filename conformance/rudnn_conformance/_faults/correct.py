"""Correct functions that share no arithmetic with each other or with the models. Any alarm on one is false."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_conformance._faults.specimen import Function
from rudnn_conformance._faults.torch_faults.products import padding_of
from rudnn_conformance._operations.attention.sdpa import math_backend

# From (q, k, v, bias, scale, input type) to the output. Heads are repeated, and hidden keys have a bias of −inf.
Core = Callable[[Tensor, Tensor, Tensor, Tensor, float, torch.dtype], Tensor]


def _attention(core: Core, working: torch.dtype = torch.float32) -> Function:
    """Operands are widened before they are broadcast, so that their gradients are summed before they are rounded."""

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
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

    return attention


def _weights(scores: Tensor, dim: int = -1) -> Tensor:
    empty = (scores == -math.inf).all(dim, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(dim).masked_fill(empty, 0)


def _textbook(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, _: torch.dtype) -> Tensor:
    return _weights(q @ k.mT * scale + bias) @ v


def _eager(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Scores and weights are held in the input type, and so are their gradients."""
    scores = ((q * scale).to(dtype).float() @ k.mT).to(dtype).float()
    return _weights(scores + bias).to(dtype).float() @ v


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


def _in_float64(function: Function) -> Function:
    def widened(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        return function(input.double(), weight.double(), bias if bias is None else bias.double(), **options).to(input)

    return widened


def _linear_from_the_bias(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Starts from the bias and adds 48 terms at a time, last first."""
    total: Any = 0 if bias is None else bias.float()
    for x, w in zip(input.float().split(48, -1)[::-1], weight.float().split(48, -1)[::-1], strict=True):
        total = total + x @ w.t()
    return total.to(input.dtype)


def _conv2d_by_taps(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """One product for each tap, on a strided window of the padded images."""
    x, filters = functional.pad(input.float(), padding_of(padding, weight, dilation)), weight.float()
    steps, gaps = (torch.tensor(each).expand(2).tolist() for each in (stride, dilation))
    for axis in (0, 1):
        x = x.unfold(input.dim() - 2 + axis, gaps[axis] * (weight.shape[2 + axis] - 1) + 1, steps[axis])
    x = x[..., :: gaps[0], :: gaps[1]].unflatten(-5, (groups, weight.shape[1]))
    filters = filters.unflatten(0, (groups, len(weight) // groups))
    total: Any = 0 if bias is None else bias.float()[:, None, None]
    for row in range(weight.shape[2]):
        total = total + torch.einsum("...gcyxt,goct->...goyx", x[..., row, :], filters[..., row, :]).flatten(-4, -3)
    return total.to(input.dtype)


def eager_softmax(x: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
    scores = x * scale
    return _weights(scores if mask is None else scores.masked_fill(~mask, -math.inf), dim)


def _softmax_in_float64(x: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
    return eager_softmax(x.double(), dim, scale=scale, mask=mask).to(x.dtype)


# What "twice eager's error" is measured against, by operation.
EAGER: dict[str, Function] = {
    "attention": _attention(_eager),
    "linear": functional.linear,
    "conv2d": functional.conv2d,
    "softmax": eager_softmax,
}

# By operation: name, function, and the tightest class that it belongs to.
FUNCTIONS: dict[str, tuple[tuple[str, Function, str], ...]] = {
    "attention": (
        ("torch's math backend", math_backend, "strict"),
        ("attention in float64", _attention(_textbook, torch.float64), "strict"),
        ("attention over split keys in base 2", _attention(_split_keys), "strict"),
        ("eager attention in the input type", EAGER["attention"], "relaxed"),
    ),
    "linear": (
        ("linear in float64", _in_float64(functional.linear), "strict"),
        ("linear from the bias, backwards", _linear_from_the_bias, "strict"),
    ),
    "conv2d": (("conv2d by rows of taps", _conv2d_by_taps, "strict"),),
    "softmax": (("softmax in float64", _softmax_in_float64, "strict"),),
}
