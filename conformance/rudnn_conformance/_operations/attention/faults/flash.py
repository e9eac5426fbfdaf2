"""A sound flash attention in torch, with a site wherever a kernel can go wrong."""

import math
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import CallState
from rudnn_conformance._operations.shared.faults import positions, rounded

TILE = 64


def attention(
    start: CallState,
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
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    mask, bias = (attn_mask, None) if is_boolean else (None, attn_mask)
    call = start.copy(q=query, k=key, v=value, mask=mask, bias=bias, dtype=query.dtype)
    call.shapes, call.causal, call.given_scale = (query.shape, key.shape, value.shape), is_causal, scale
    call.queries, call.keys, call.size, call.value_size = *query.shape[-2:-1], *key.shape[-2:], value.shape[-1]
    call.group = query.shape[-3] // max(key.shape[-3], 1) if enable_gqa else 1
    call.scale = call.at("scale", 1 / math.sqrt(call.size or 1) if scale is None else scale)

    q, k, v = map(call.read, "qkv")
    if enable_gqa:
        k, v = _per_query_head(call, k), _per_query_head(call, v)
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (tensor.expand(*batch, -1, -1) for tensor in (q, k, v))
    added = q.new_zeros(()) if bias is None else call.read("bias")
    added = added.expand(*batch, call.queries, call.keys)

    call.row, call.col = positions(added, -2), positions(added, -1)
    keep = call.at("causal", call.col <= call.row) if is_causal else q.new_ones((), dtype=torch.bool)
    if mask is not None:
        keep = keep & call.at("mask", mask)
    return call.finish(_Flash.apply(q, k, v, added, call.at("keep", keep), call.copy()))


def _per_query_head(call: CallState, tensor: Tensor) -> Tensor:
    heads, call.key_heads = call.q.shape[-3], tensor.shape[-3]
    call.head = torch.arange(heads, device=tensor.device)
    return tensor.index_select(-3, call.at("key head", call.head * call.key_heads // max(heads, 1)))


class _Flash(torch.autograd.Function):
    """On float32 copies, so that autograd sums the gradient of a broadcast operand before rounding it."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor, call: CallState) -> Tensor:
        call.products = call.at("products", call.at("query", q) @ k.mT)
        scores = call.at("scores", call.at("scaled", call.products * call.scale) + bias)
        call.unmasked, scores = scores, scores.masked_fill(~keep, -math.inf)
        call.empty = (scores == -math.inf).all(-1, keepdim=True)
        call.scores = scores = call.at("masked", scores)

        maximum = call.at("floor", q.new_full((*q.shape[:-1], 1), -math.inf))
        total, out = torch.zeros_like(maximum), q.new_zeros(*q.shape[:-1], v.shape[-1])
        for start in range(0, call.keys, TILE):
            call.start, call.tile = start, scores[..., start : start + TILE]
            call.maximum = torch.maximum(maximum, call.at("tile maximum", call.tile.amax(-1, keepdim=True)))
            shift = call.at("shift", call.maximum.nan_to_num(neginf=0.0))
            weights = call.at("weights", (call.tile - shift).exp())
            rescale, maximum = call.at("rescale", (maximum - shift).exp()), call.maximum
            total = call.at("running total", total * rescale + weights.sum(-1, keepdim=True))
            weighted = rounded(call.at("operand", weights), call) @ v[..., start : start + TILE, :]
            out = call.at("accumulator", out * call.at("output rescale", rescale) + weighted)
        call.shift = maximum.nan_to_num(neginf=0.0)
        call.total = call.at("total", total).masked_fill(call.empty, 1)
        call.values = v
        out = call.at("out", (out / call.total).masked_fill(call.empty, 0))
        ctx.call = call
        ctx.save_for_backward(q, k, v, rounded(out, call))
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        call, (q, k, v, out) = ctx.call, ctx.saved_tensors
        weights = call.at("recomputed", (call.scores - call.shift).exp() / call.total)
        delta = call.at("delta", (grad_out * out).sum(-1, keepdim=True))
        dscores = torch.where(weights == 0, 0, weights * (call.at("dweights", grad_out @ v.mT) - delta))
        call.dscores, call.float_keys = rounded(call.at("dscores", dscores), call), k
        scale = call.at("backward scale", call.scale)
        dq = call.at("dq per head", call.dscores @ k * scale)
        dk = call.at("dk per head", call.dscores.mT @ q * scale)
        dv = call.at("dv per head", rounded(call.at("backward operand", weights), call).mT @ grad_out)
        return dq, dk, dv, call.at("dbias per score", dscores), None, None
