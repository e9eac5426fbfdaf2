"""Correct attention with the serving features, aligned lower-right: each way of computing, on each way of storing."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._operations.shared.faults import softmax_or_zeros

Core = Callable[..., tuple[Tensor, Tensor]]  # from q, k, v as (B, H, L, D), lengths and options to the output and LSE

_SHARES = 3


def dense(core: Core, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None = None, **options: Any) -> Any:
    options.pop("enable_gqa", None)
    lengths = torch.full((len(q),), k.shape[2], device=q.device) if key_lengths is None else key_lengths
    causal, return_lse = options.pop("is_causal", False), options.pop("return_lse", False)
    out, lse = core(q, k, v, lengths, causal=causal, **options)
    return (out, lse) if return_lse else out


def packed(core: Core, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, *_: int, **options: Any) -> Any:
    keys, values = (keyed.transpose(0, 1)[None].split(cu_k.diff().tolist(), 2) for keyed in (k, v))
    return _ragged(core, q, keys, values, cu_q, cu_k.diff(), **options)


def paged(core: Core, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **options: Any) -> Any:
    """It reads every page in the table whole, and gives the slots past an item's length a weight of 0."""
    keys, values = (cache[table.long()].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    if "k_scale" in options:
        held_in = q.dtype if core is CORES[EAGER] else torch.float32
        keys = (keys.float() * options.pop("k_scale").view(-1, 1, 1)).to(held_in)
        values = (values.float() * options.pop("v_scale").view(-1, 1, 1)).to(held_in)
    if "cu_seqlens_q" not in options:
        return dense(core, q, keys, values, lengths, is_causal=options.pop("causal", False), **options)
    del options["max_seqlen_q"]
    return _ragged(core, q, keys.split(1), values.split(1), options.pop("cu_seqlens_q"), lengths, **options)


def _ragged(core: Core, q: Tensor, keys: Any, values: Any, starts: Tensor, lengths: Tensor, **options: Any) -> Any:
    return_lse, slopes = options.pop("return_lse", False), options.pop("alibi_slopes", None)
    if "sinks" in options:  # so that their gradient is summed over the items before it is rounded
        options["sinks"] = options["sinks"].float()
    parts = []
    for item, (first, end) in enumerate(pairwise(starts.tolist())):
        own_slopes = slopes[item] if slopes is not None and slopes.ndim == 2 else slopes
        queries = q[first:end].transpose(0, 1)[None]
        parts.append(core(queries, keys[item], values[item], lengths[item, None], alibi_slopes=own_slopes, **options))
    out, lse = (torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True))
    return (out, lse) if return_lse else out


def _core(
    working: torch.dtype,
    weigh: Callable[[Tensor, Tensor, Tensor | None, torch.dtype], tuple[Tensor, Tensor]],
    rounds_scores: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    *,
    attn_mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    k, v = (keyed.to(working).repeat_interleave(q.shape[1] // keyed.shape[1], 1) for keyed in (k, v))
    scores = q.to(working) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.to(q.dtype).to(working) if rounds_scores else scores
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    key, ends = torch.arange(k.shape[2], device=q.device), lengths.view(-1, 1, 1, 1)
    ahead = key - (ends + torch.arange(-q.shape[2], 0, device=q.device)[:, None])
    left, right = (math.inf if side is None else side for side in window or (None, None))
    keep = (key < ends) & (ahead >= -left) & (ahead <= (0 if causal else right))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        keep = keep & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask.to(working)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(working)[..., None, None] * ahead.abs()
    sink = None if sinks is None else sinks.to(working)[:, None, None].expand(*scores.shape[:-1], 1)
    out, lse = weigh(scores.where(keep, -math.inf), v, sink, q.dtype)
    return out.to(q.dtype), lse.detach().float()


def _textbook(scores: Tensor, v: Tensor, sink: Tensor | None, _: torch.dtype) -> tuple[Tensor, Tensor]:
    every = scores if sink is None else torch.cat([scores, sink], -1)
    return softmax_or_zeros(every)[..., : v.shape[2]] @ v, every.logsumexp(-1)


def _eager(scores: Tensor, v: Tensor, sink: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights are held in the input type."""
    every = scores if sink is None else torch.cat([sink, scores], -1)
    return softmax_or_zeros(every)[..., sink is not None :].to(dtype).float() @ v, every.logsumexp(-1)


def _split_keys(scores: Tensor, v: Tensor, sink: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Interleaved shares of the keys in base 2, which are then merged with the sink as one more share."""
    if not v.shape[2]:
        return _textbook(scores, v, sink, dtype)
    parts = []
    for first in range(min(v.shape[2], _SHARES)):
        share = scores[..., first::_SHARES]
        peak = share.detach().amax(-1, keepdim=True)
        powers = ((share - peak.nan_to_num(neginf=0.0)) * math.log2(math.e)).exp2()
        parts.append((peak, powers.sum(-1, keepdim=True), powers @ v[:, :, first::_SHARES]))
    if sink is not None:
        parts.append((sink.detach(), (sink - sink.detach()).exp(), torch.zeros_like(parts[0][2])))
    peaks, totals, outputs = (torch.stack(column) for column in zip(*parts, strict=True))
    highest = peaks.amax(0).nan_to_num(neginf=0.0)
    factors = (peaks - highest).exp()
    total = (totals * factors).sum(0)
    return (outputs * factors).sum(0) / total.masked_fill(total == 0, 1), (highest + total.log())[..., 0]


EAGER = "in the input type"
CORES: dict[str, Core] = {
    "in float64": partial(_core, torch.float64, _textbook, False),
    "over split keys in base 2": partial(_core, torch.float32, _split_keys, False),
    EAGER: partial(_core, torch.float32, _eager, True),
}
