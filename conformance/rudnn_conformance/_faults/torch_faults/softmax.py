"""A sound softmax in torch, and its faults."""

import math
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._faults.torch_faults import deviation as common
from rudnn_conformance._faults.torch_faults.deviation import Call, Deviation, zero_from, zero_tail


def softmax(
    deviation: Deviation | None,
    memory: dict[Any, Any],
    x: Tensor,
    dim: int = -1,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    call = Call(deviation=deviation, memory=memory, x=x, mask=mask, dtype=x.dtype, shapes=x.shape)
    call.scale, dim = call.at("scale", scale), call.at("dim", dim)
    keep = x.new_ones((), dtype=torch.bool) if mask is None else call.at("mask", mask)
    rows, keep = (torch.atleast_1d(each).movedim(dim, -1) for each in (call.at("x", x).float(), keep.expand_as(x)))
    call.length, call.last_axis = rows.shape[-1], dim in (-1, x.dim() - 1)
    out = _Softmax.apply(rows, keep, Call(**vars(call))).movedim(-1, dim).reshape(x.shape)
    return call.with_gradient("grad_out", out.to(x.dtype))


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, keep: Tensor, call: Call) -> Tensor:
        # float64 keeps finfo.min finite under any scale.
        call.unmasked = call.at("scaled", rows.double() * call.scale)
        call.scores = call.unmasked.masked_fill(~keep, -math.inf)
        call.empty = (call.scores == -math.inf).all(-1, keepdim=True)
        maximum = call.scores.amax(-1, keepdim=True) if call.length else call.scores.sum(-1, keepdim=True)
        call.shift = call.at("maximum", maximum).masked_fill(call.empty, 0)
        weights = call.at("shifted", (call.scores - call.shift).float()).exp()
        total = call.at("total", call.at("summed", weights).sum(-1, keepdim=True))
        out = call.at("out", (weights / total).masked_fill(call.empty, 0))
        ctx.call = call
        ctx.save_for_backward(common.rounded(out, call))
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        call, (out,) = ctx.call, ctx.saved_tensors
        mean = call.at("terms", out * grad_out).sum(-1, keepdim=True)
        return call.at("dx", call.at("backward scale", call.scale) * out * (grad_out - mean)), None, None


def _sum_in_input_type(weights: Tensor, call: Call) -> Tensor:
    total = torch.zeros_like(weights[..., :1])
    for part in weights.split(64, -1):
        total = common.rounded(total + part.sum(-1, keepdim=True), call)
    return total


# fmt: off
KINDS = {
    "empty rows and sentinels": (
        Deviation("the maximum is not subtracted", "maximum", common.zeroed),
        Deviation("a hidden row gives NaN", "out", lambda out, call: out.masked_fill(call.empty, math.nan)),
        Deviation("the row's maximum starts at -50,000", "maximum", lambda maximum, _: maximum.clamp(min=-5e4)),
        Deviation("hidden cells count towards the maximum", "maximum",
                  lambda _, call: call.unmasked.amax(-1, keepdim=True), lambda call: call.length),
        Deviation("a row of finfo.min overflows in base 2", "scaled",
                  lambda scores, _: scores.masked_fill((scores.float() * math.log2(math.e)).isinf(), -math.inf)),
    ),
    "tiles and shapes": (
        Deviation("padding cells count in the sum", "total",
                  lambda total, call: total + -call.length % 8 * (-call.shift).exp().float()),
        Deviation("the maximum covers the first 1,024 cells only", "maximum",
                  lambda maximum, call: call.scores[..., :1024].amax(-1, keepdim=True).where(
                      call.scores[..., :1].isfinite(), maximum), lambda call: call.length),
        Deviation("softmax rows past 65,535 are not run", "out", zero_from(-2, 65_535)),
        Deviation("dim 0 means the last axis", "dim", lambda dim, _: dim or -1),
    ),
    "scale": (
        Deviation("a negative scale loses its sign", "scale", lambda scale, _: abs(scale)),
        Deviation("dx misses the scale", "backward scale", lambda *_: 1.0),
    ),
    "layout": (
        Deviation("the last stride of x is taken to be 1", "x", common.with_unit_stride),
        Deviation("offsets of x wrap at 32 bits", "x", common.wrapping()),
        Deviation("the softmax mask is read as contiguous", "mask", common.as_contiguous),
        Deviation("dy is read as contiguous", "grad_out", common.as_contiguous),
    ),
    "state": (Deviation("x is used as scratch space", "x", common.overwritten),),
    "rare conjunction": (
        Deviation("the backward sum loses the tail of rows past 4,096", "terms", zero_tail(-1, 4096)),
        Deviation("a masked bfloat16 sum along an inner axis loses its tail", "summed", zero_tail(-1, 32),
                  lambda call: call.mask is not None and call.dtype == torch.bfloat16 and not call.last_axis),
    ),
    "a model's layer": (
        Deviation("sliced half-precision logits are read as contiguous", "x", common.as_contiguous,
                  lambda call: call.x.dim() == 2 and call.x.shape[1] >= 30_000 and call.dtype != torch.float32),
        Deviation("dx of many heads' scores loses the last partial tile of rows", "dx", zero_tail(-2, 16),
                  lambda call: call.x.dim() == 4 and call.length > 64 and call.x.shape[1] > 2),
        Deviation("a channels-last feature map's sum loses classes past a multiple of 8", "summed", zero_tail(-1, 8),
                  lambda call: call.x.dim() == 4 and call.x.stride(1) == 1 and call.x.shape[2:].numel() > 1024),
    ),
    common.STRICT_KIND: (
        Deviation("the sum is kept in the input type", "summed", _sum_in_input_type),
        Deviation("x minus its maximum is rounded to the input type", "shifted", common.rounded),
        Deviation("the weights are truncated", "out", common.truncated),
        Deviation("dx is truncated", "dx", common.truncated),
        Deviation("the softmax sum has 1e-5 added", "total", lambda total, _: total + 1e-5),
    ),
}
# fmt: on
