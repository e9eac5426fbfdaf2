"""A sound conv2d in torch with its faults, and a correct function with arithmetic of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Fault, SeededFaults
from rudnn_conformance._operations.conv2d.check import DEFAULTS
from rudnn_conformance._operations.shared import faults as common
from rudnn_conformance._operations.shared.faults import positions, zero_from, zero_tail, zeroed


def _sound(start: CallState, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    stride, padding, dilation, groups = (DEFAULTS | options).values()
    call = start.copy(x=input, weight=weight, bias=bias, dtype=input.dtype, shapes=(input.shape, weight.shape))
    call.groups, call.stride, call.dilation = groups, _pair(stride), _pair(dilation)
    x, weight, bias = map(call.read, ("x", "weight", "bias"))
    call.padding = _padding_of(padding, weight, call.dilation)
    call.unpadded, x = x, functional.pad(x, call.at("padding", call.padding))
    x = call.at("padded", x)
    call.convolve = lambda x, weight: functional.conv2d(x, weight, None, stride, 0, dilation, groups)
    call.operands = (x, weight)
    total = call.at("product", call.convolve(x, weight))
    return call.finish(call.at("out", total if bias is None else total + call.at("added", bias)[:, None, None]))


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _padding_of(padding: Any, weight: Tensor, dilation: Any) -> tuple[int, int, int, int]:
    """Left, right, top and bottom."""
    if padding == "same":
        high, wide = (step * (taps - 1) for step, taps in zip(_pair(dilation), weight.shape[2:], strict=True))
        return wide // 2, wide - wide // 2, high // 2, high - high // 2
    high, wide = _pair(0 if padding == "valid" else padding)
    return wide, wide, high, high


def _rows_wrap(padded: Tensor, call: CallState) -> Tensor:
    """With no check on the column, the left padding holds the end of the row above."""
    left, _, top, _ = call.padding
    padded = padded.clone()
    padded[..., top + 1 : top + call.unpadded.shape[-2], left - 1] = call.unpadded[..., :-1, -1]
    return padded


def _taps_summed_in_input_type(_: Tensor, call: CallState) -> Tensor:
    x, weight = call.operands
    rows = (weight * (positions(weight, -2) == row) for row in range(weight.shape[-2]))
    return common.rounded_sum((call.convolve(x, taps) for taps in rows), call)


# fmt: off
_BY_KIND = {
    "convolution": (
        Fault("every group reads the first one's channels", "x",
              lambda x, call: torch.cat([x.chunk(call.groups, -3)[0]] * call.groups, -3)),
        Fault("depthwise outputs are interleaved", "product",
              lambda out, call: out.unflatten(-3, (call.groups, -1)).transpose(-3, -4).flatten(-4, -3),
              lambda call: call.weight.shape[1] == 1 and call.weight.numel()),
        Fault("a dilated kernel is flipped", "weight", lambda weight, _: weight.flip(-1),
              lambda call: call.dilation[1] > 1),
        Fault("'same' puts its odd padding first", "padding",
              lambda sides, _: (sides[1], sides[0], sides[3], sides[2])),
        Fault("the left padding holds the row above", "padded", _rows_wrap,
              lambda call: call.padding[0] and call.x.numel()),
        Fault("groups share the first one's bias", "added",
              lambda bias, call: bias.chunk(call.groups)[0].repeat(call.groups)),
    ),
    "tiles and shapes": (Fault("images past 65,535 are not run", "out", zero_from(-4, 65_535)),),
    "layout": (
        Fault("the filters are read as contiguous", "weight", common.as_contiguous),
        Fault("a channels-last image is read as contiguous", "x", common.as_contiguous,
              lambda call: call.x.stride(-3) == 1),
        Fault("offsets of the images wrap at 32 bits", "x", common.wrapping()),
    ),
    "gradients": (
        Fault("dinput is unwritten where a stride skips pixels", "dx",
              lambda grad, _: torch.where(grad == 0, torch.empty_like(grad), grad),
              lambda call: call.stride[1] > call.weight.shape[-1]),
        Fault("dweight is skipped unless the images need a gradient", "dweight", zeroed,
              lambda call: not call.x.requires_grad),
    ),
    "rare conjunction": (
        Fault("a strided, dilated, grouped dweight loses its last tap", "dweight",
              lambda grad, call: zero_from(-1, grad.shape[-1] - 1)(grad, call),
              lambda call: max(call.stride) > 1 and max(call.dilation) > 1 and call.groups > 1),
        Fault("taps past the seventh are dropped", "weight", zero_from(-1, 7)),
        Fault("a 1 × 1 float16 kernel drops channels past a multiple of 8", "weight", zero_tail(-3, 8),
              lambda call: call.weight.shape[2:] == (1, 1) and call.dtype == torch.float16),
    ),
    "a model's layer": (
        Fault("a wide channels-last depthwise layer loses channels past a multiple of 8", "out", zero_tail(-3, 8),
              lambda call: call.groups >= 64 and call.weight.shape[1] == 1 and call.x.stride(-3) == 1),
        Fault("a wide half-precision strided 3 × 3 loses an odd last column of dinput", "dx", zero_tail(-1, 2),
              lambda call: call.weight.shape[1] >= 32 and call.weight.shape[2:] == (3, 3)
              and call.stride == (2, 2) and call.dtype != torch.float32),
        Fault("a bottleneck reads a slice of the channels as dense", "x", common.as_contiguous,
              lambda call: call.weight.shape[1] >= 256 and call.x.stride(-1) == 1),
    ),
    PRECISION_KIND: (
        Fault("the images are read as TF32", "x", common.as_tf32),
        Fault("a 1 × 1 kernel on whole tiles uses TF32", "x", common.as_tf32,
              lambda call: call.weight.shape[2:] == (1, 1) and call.weight.shape[1] % 64 == 0),
        Fault("rows of taps are summed in the input type", "product", _taps_summed_in_input_type),
        Fault("the convolution is truncated", "out", common.truncated),
    ),
}
# fmt: on


def _by_taps(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """One product for each tap, on a strided window of the padded images."""
    stride, padding, dilation, groups = (DEFAULTS | options).values()
    x, filters = functional.pad(input.float(), _padding_of(padding, weight, dilation)), weight.float()
    steps, gaps = _pair(stride), _pair(dilation)
    for axis in (0, 1):
        x = x.unfold(input.dim() - 2 + axis, gaps[axis] * (weight.shape[2 + axis] - 1) + 1, steps[axis])
    x = x[..., :: gaps[0], :: gaps[1]].unflatten(-5, (groups, weight.shape[1]))
    filters = filters.unflatten(0, (groups, len(weight) // groups))
    total: Any = 0 if bias is None else bias.float()[:, None, None]
    for row in range(weight.shape[2]):
        total = total + torch.einsum("...gcyxt,goct->...goyx", x[..., row, :], filters[..., row, :]).flatten(-4, -3)
    return total.to(input.dtype)


FAULTS = SeededFaults(_sound, _BY_KIND, {"conv2d by rows of taps": _by_taps}, eager=functional.conv2d)
