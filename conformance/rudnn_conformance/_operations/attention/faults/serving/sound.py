"""Sound attention with the serving features, aligned lower-right, with a site wherever a kernel can go wrong."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import CallState
from rudnn_conformance._operations.shared.faults import positions

_DEFAULTS = dict.fromkeys(("causal", "window", "scale", "softcap", "alibi_slopes", "sinks", "return_lse", "bias"))
_DEFAULTS |= dict.fromkeys(("k_scale", "v_scale"))


def dense(start: CallState, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None = None, **options: Any) -> Any:
    options["causal"], mask = options.pop("is_causal", False), options.pop("attn_mask", None)
    if mask is not None:
        options["bias"] = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask.float()
    call = _begin(start, q, k, v, options)
    given = call.at("lengths", key_lengths)
    lengths = torch.full((len(q),), k.shape[2], device=q.device) if given is None else given
    q, k, v = map(call.read, "qkv")
    return _finish(call, *_attend(call, q, k, v, lengths, call.slopes))


def packed(
    start: CallState, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, *longest: int, **options: Any
) -> Any:
    call = _begin(start, q, k, v, options)
    call.cu_q, call.cu_k, (call.longest_q, call.longest_k) = cu_q, cu_k, longest
    keys, values = call.read("k"), call.read("v")
    items = []
    for first, end in pairwise(call.at("key starts", cu_k).tolist()):
        span = slice(*call.at("key span", (first, end)))
        items.append([keyed[span].transpose(0, 1)[None] for keyed in (keys, values)])
    lengths = torch.tensor([item[0].shape[2] for item in items], device=q.device)
    return _finish(call, *_each_item(call, cu_q, items, lengths))


def paged(
    start: CallState,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    key_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **options: Any,
) -> Any:
    call = _begin(start, q, k, v, options)
    call.page_size, call.table, call.key_lengths, call.cu_q = k.shape[1], table, key_lengths, cu_seqlens_q
    call.shapes, call.longest_q = (q.shape, k.shape, table.shape), options.get("max_seqlen_q")
    call.key = torch.arange(table.shape[1] * call.page_size, device=q.device)
    pages = call.at("table", table)[:, call.at("entry", call.key // call.page_size)].long()
    slots = call.at("slot", call.key % call.page_size)
    keys = _meant(call, "k", call.at("k", k)[pages, slots]).transpose(1, 2)
    values = _meant(call, "v", call.at("v", v)[call.at("value pages", pages), slots]).transpose(1, 2)
    lengths = call.at("lengths", key_lengths)
    if cu_seqlens_q is None:
        return _finish(call, *_attend(call, call.read("q"), keys, values, lengths, call.slopes))
    items = [[keys[item, None], values[item, None]] for item in range(len(table))]
    return _finish(call, *_each_item(call, cu_seqlens_q, items, lengths))


def _meant(call: CallState, name: str, stored: Tensor) -> Tensor:
    """The float32 numbers that the slots of K's or V's cache stand for."""
    if (scale := getattr(call, f"{name}_scale")) is None:
        return stored.float()
    call.stored = stored
    return call.at(
        f"scaled {name}", call.at(f"widened {name}", stored.float()) * call.at(f"{name}_scale", scale).view(-1, 1)
    )


def _begin(start: CallState, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> CallState:
    call = start.copy(q=q, k=k, v=v, dtype=q.dtype, shapes=(q.shape, k.shape), cu_q=None, **_DEFAULTS | options)
    call.given_scale = call.scale
    call.scale = q.shape[-1] ** -0.5 if call.scale is None else call.scale
    call.slopes, call.sink_scores = call.at("slopes", call.alibi_slopes), call.read("sinks")
    return call


def _finish(call: CallState, out: Tensor, lse: Tensor) -> Any:
    return (call.finish(out), call.at("returned lse", lse)) if call.return_lse else call.finish(out)


def _each_item(call: CallState, starts: Tensor, items: list[list[Tensor]], lengths: Tensor) -> list[Tensor]:
    q, parts = call.read("q"), []
    for item, (first, end) in enumerate(pairwise(call.at("query starts", starts).tolist())):
        call.item, call.first = item, first
        k, v = items[call.at("item", item)]
        slopes = call.slopes
        slopes = slopes[call.at("slopes' item", item)] if slopes is not None and slopes.ndim == 2 else slopes
        parts.append(_attend(call, q[first:end].transpose(0, 1)[None], k, v, lengths[item, None], slopes))
    return [torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True)]


def _attend(
    call: CallState, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """On (B, H, L, D) in float32."""
    call.queries, call.keys, call.group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    k, v = (keyed.repeat_interleave(call.group, 1) for keyed in (k, v))
    call.uncapped = scores = call.at("queries", q) @ k.mT * call.at("scale", call.scale)
    call.row, call.col, call.lengths = positions(scores, -2), positions(scores, -1), lengths.view(-1, 1, 1, 1)
    call.position = call.at("position", call.row + call.lengths - call.queries)
    if call.softcap:
        scores = call.at("capped", call.softcap * call.at("tanh", (scores / call.softcap).tanh()))
    if call.bias is not None:
        scores = call.at("biased", scores + call.bias)
    if slopes is not None:
        call.penalty = call.at("item's slopes", slopes)[..., None, None]
        call.penalty = call.penalty * call.at("distance", (call.position - call.col).abs())
        scores = call.at("with alibi", scores - call.penalty)
    keep = call.col < call.lengths
    if call.causal:
        keep = keep & call.at("causal", call.col <= call.position)
    left, right = call.at("window", call.window) or (None, None)
    if left is not None:
        keep = keep & call.at("left", call.col >= call.position - left)
    if right is not None:
        keep = keep & (call.col <= call.position + right)
    call.unmasked, call.scores = scores, scores.masked_fill(~call.at("keep", keep), -math.inf)

    sinks = scores.new_full((1,), -math.inf) if call.sinks is None else call.at("sink scores", call.sink_scores)
    every = torch.cat([call.scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    call.shift = call.at("shift", every.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0))
    powers = (every - call.shift).exp()
    total = call.at("total", powers.sum(-1, keepdim=True))
    out = call.at("out", call.at("weights", powers[..., :-1]) / total.masked_fill(total == 0, 1) @ v)
    return out, call.at("lse", (call.shift + total.log()).detach())[..., 0]
