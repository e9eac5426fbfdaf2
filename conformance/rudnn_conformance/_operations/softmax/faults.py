"""A sound softmax in torch with its faults, and a correct function with arithmetic of its own."""

import math
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Fault, SeededFaults
from rudnn_conformance._operations.shared import faults as common
from rudnn_conformance._operations.shared.faults import softmax_or_zeros, zero_from, zero_tail


def _sound(start: CallState, x: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
    call = start.copy(x=x, mask=mask, dtype=x.dtype, shapes=x.shape)
    call.scale, dim = call.at("scale", scale), call.at("dim", dim)
    keep = x.new_ones((), dtype=torch.bool) if mask is None else call.at("mask", mask)
    rows, keep = (torch.atleast_1d(each).movedim(dim, -1) for each in (call.at("x", x).float(), keep.expand_as(x)))
    call.length, call.last_axis = rows.shape[-1], dim in (-1, x.dim() - 1)
    return call.finish(_Softmax.apply(rows, keep, call.copy()).movedim(-1, dim).reshape(x.shape))


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, keep: Tensor, call: CallState) -> Tensor:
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


# fmt: off
_BY_KIND = {
    "empty rows and sentinels": (
        Fault("the maximum is not subtracted", "maximum", common.zeroed),
        Fault("a hidden row gives NaN", "out", lambda out, call: out.masked_fill(call.empty, math.nan)),
        Fault("the row's maximum starts at -50,000", "maximum", lambda maximum, _: maximum.clamp(min=-5e4)),
        Fault("hidden cells count towards the maximum", "maximum",
              lambda _, call: call.unmasked.amax(-1, keepdim=True), lambda call: call.length),
        Fault("a row of finfo.min overflows in base 2", "scaled",
              lambda scores, _: scores.masked_fill((scores.float() * math.log2(math.e)).isinf(), -math.inf)),
    ),
    "tiles and shapes": (
        Fault("padding cells count in the sum", "total",
              lambda total, call: total + -call.length % 8 * (-call.shift).exp().float()),
        Fault("the maximum covers the first 1,024 cells only", "maximum",
              lambda maximum, call: call.scores[..., :1024].amax(-1, keepdim=True).where(
                  call.scores[..., :1].isfinite(), maximum), lambda call: call.length),
        Fault("softmax rows past 65,535 are not run", "out", zero_from(-2, 65_535)),
        Fault("dim 0 means the last axis", "dim", lambda dim, _: dim or -1),
    ),
    "scale": (
        Fault("a negative scale loses its sign", "scale", lambda scale, _: abs(scale)),
        Fault("dx misses the scale", "backward scale", lambda *_: 1.0),
    ),
    "layout": (
        Fault("the last stride of x is taken to be 1", "x", common.with_unit_stride),
        Fault("offsets of x wrap at 32 bits", "x", common.wrapping()),
        Fault("the softmax mask is read as contiguous", "mask", common.as_contiguous),
        Fault("dy is read as contiguous", "grad_out", common.as_contiguous),
    ),
    "state": (Fault("x is used as scratch space", "x", common.overwritten),),
    "rare conjunction": (
        Fault("the backward sum loses the tail of rows past 4,096", "terms", zero_tail(-1, 4096)),
        Fault("a masked bfloat16 sum along an inner axis loses its tail", "summed", zero_tail(-1, 32),
              lambda call: call.mask is not None and call.dtype == torch.bfloat16 and not call.last_axis),
    ),
    "a model's layer": (
        Fault("sliced half-precision logits are read as contiguous", "x", common.as_contiguous,
              lambda call: call.x.dim() == 2 and call.x.shape[1] >= 30_000 and call.dtype != torch.float32),
        Fault("dx of many heads' scores loses the last partial tile of rows", "dx", zero_tail(-2, 16),
              lambda call: call.x.dim() == 4 and call.length > 64 and call.x.shape[1] > 2),
        Fault("a channels-last feature map's sum loses classes past a multiple of 8", "summed", zero_tail(-1, 8),
              lambda call: call.x.dim() == 4 and call.x.stride(1) == 1 and call.x.shape[2:].numel() > 1024),
    ),
    PRECISION_KIND: (
        Fault("the sum is kept in the input type", "summed",
              lambda weights, call: common.rounded_sum((part.sum(-1, True) for part in weights.split(64, -1)), call)),
        Fault("x minus its maximum is rounded to the input type", "shifted", common.rounded),
        Fault("the weights are truncated", "out", common.truncated),
        Fault("dx is truncated", "dx", common.truncated),
        Fault("the softmax sum has 1e-5 added", "total", lambda total, _: total + 1e-5),
    ),
}
# fmt: on


def _eager(x: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
    scores = x * scale
    return softmax_or_zeros(scores if mask is None else scores.masked_fill(~mask, -math.inf), dim)


def _in_float64(x: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
    return _eager(x.double(), dim, scale=scale, mask=mask).to(x.dtype)


FAULTS = SeededFaults(_sound, _BY_KIND, {"softmax in float64": _in_float64}, _eager)
