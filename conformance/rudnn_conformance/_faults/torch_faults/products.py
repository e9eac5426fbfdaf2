"""A sound linear and conv2d in torch, and their faults."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_conformance._faults.torch_faults import deviation as common
from rudnn_conformance._faults.torch_faults.deviation import Call, Deviation, positions, zero_from, zero_tail, zeroed

SPLIT = 256  # terms in each partial sum of `linear`


def _start(deviation: Deviation | None, memory: dict[Any, Any], x: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
    shapes = (x.shape, weight.shape)
    return Call(deviation=deviation, memory=memory, x=x, weight=weight, bias=bias, dtype=x.dtype, shapes=shapes)


def _operand(call: Call, name: str) -> Any:
    tensor = getattr(call, name)
    return None if tensor is None else call.with_gradient(f"d{name}", call.at(name, tensor).float())


def _finish(call: Call, out: Tensor) -> Tensor:
    return call.at("result", call.with_gradient("grad_out", call.at("out", out).to(call.dtype)))


def linear(
    deviation: Deviation | None, memory: dict[Any, Any], input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    call = _start(deviation, memory, input, weight, bias)
    call.depth, call.rows = input.shape[-1], input.shape[:-1].numel()
    x, weight, bias = (_operand(call, name) for name in ("x", "weight", "bias"))
    total: Any = 0
    for left, right in zip(x.split(SPLIT, -1), weight.split(SPLIT, -1), strict=True):
        total = total + call.at("partial", functional.linear(left, right))
    total = call.at("product", total)
    return _finish(call, total if bias is None else total + call.at("added", bias))


def conv2d(
    deviation: Deviation | None,
    memory: dict[Any, Any],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    call = _start(deviation, memory, input, weight, bias)
    call.groups, call.stride, call.dilation, call.same = groups, _pair(stride), _pair(dilation), padding == "same"
    x, weight, bias = (_operand(call, name) for name in ("x", "weight", "bias"))
    call.padding = padding_of(padding, weight, call.dilation)
    call.unpadded, x = x, functional.pad(x, call.at("padding", call.padding))
    x = call.at("padded", x)
    call.convolve = lambda x, weight: functional.conv2d(x, weight, None, stride, 0, dilation, groups)
    call.operands = (x, weight)
    total = call.at("product", call.convolve(x, weight))
    return _finish(call, total if bias is None else total + call.at("added", bias)[:, None, None])


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def padding_of(padding: Any, weight: Tensor, dilation: Any) -> tuple[int, int, int, int]:
    """Left, right, top and bottom."""
    if padding == "same":
        high, wide = (step * (taps - 1) for step, taps in zip(_pair(dilation), weight.shape[2:], strict=True))
        return wide // 2, wide - wide // 2, high // 2, high - high // 2
    high, wide = _pair(0 if padding == "valid" else padding)
    return wide, wide, high, high


def _overrun(product: Tensor, call: Call) -> Tensor:
    """The element after the input's last meets a weight of 0, which hides it unless it is NaN."""
    x = call.x.detach()
    after = x.storage_offset() + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1
    exists = x.numel() and after < x.untyped_storage().nbytes() // x.element_size()
    return product + 0 * x.as_strided((), (), after) if exists else product


def _rows_wrap(padded: Tensor, call: Call) -> Tensor:
    """With no check on the column, the left padding holds the end of the row above."""
    left, _, top, _ = call.padding
    padded = padded.clone()
    padded[..., top + 1 : top + call.unpadded.shape[-2], left - 1] = call.unpadded[..., :-1, -1]
    return padded


def _taps_summed_in_input_type(product: Tensor, call: Call) -> Tensor:
    x, weight = call.operands
    product = torch.zeros_like(product)
    for row in range(weight.shape[-2]):
        product = common.rounded(product + call.convolve(x, weight * (positions(weight, -2) == row)), call)
    return product


def _is_square(call: Call) -> bool:
    return call.x.dim() == call.weight.dim() == 2 and call.bias.shape == call.x.shape[:1] == call.weight.shape[:1]


# fmt: off
LINEAR_KINDS = {
    "bias": (
        Deviation("a square product adds its bias along the rows", "added", lambda bias, _: bias[:, None], _is_square),
        Deviation("the bias is added in each split of 4,096", "added",
                  lambda bias, call: bias * max(-(-call.depth // 4096), 1)),
        Deviation("an empty sum drops the bias", "added", zeroed, lambda call: not call.depth),
        Deviation("the stride of the bias is taken to be 1", "bias", common.with_unit_stride),
    ),
    "tiles and shapes": (
        Deviation("the sum over k overruns", "product", _overrun, lambda call: call.depth % 32),
        Deviation("an odd last tile of k is dropped", "x",
                  lambda x, call: zero_from(-1, call.depth - 32)(x, call),
                  lambda call: call.depth > 64 and call.depth % 64 == 32),
        Deviation("rows past 65,535 are not run", "out", zero_from(-2, 65_535)),
        Deviation("a short last group of tiles is not run", "out", zero_tail(-2, 2048),
                  lambda call: call.weight.shape[0] > 256),
        Deviation("no rows leave dweight unwritten", "dweight", common.unwritten, lambda call: not call.rows),
    ),
    "layout": (
        Deviation("the weight is read as contiguous", "weight", common.as_contiguous),
        Deviation("the address of the input is rounded down to 16 bytes", "x", common.aligned_down),
        Deviation("offsets of the weight wrap at 32 bits", "weight", common.wrapping()),
        Deviation("the upstream gradient is read as contiguous", "grad_out", common.as_contiguous),
    ),
    "gradients": (
        Deviation("dbias is skipped unless the weight needs a gradient", "dbias", zeroed,
                  lambda call: not call.weight.requires_grad),
    ),
    "state": (
        Deviation("the packed weight is cached by shape", "weight", common.stale),
        Deviation("the product lives in a reused workspace", "result", common.in_workspace),
    ),
    "rare conjunction": (
        Deviation("one row in float16 loses its last partial tile of k", "x", zero_tail(-1, 128),
                  lambda call: call.rows == 1 and call.dtype == torch.float16),
        Deviation("columns past 1,024 are not run", "out", zero_from(-1, 1024)),
        Deviation("dweight of a batched bfloat16 input loses its tail", "dweight", zero_tail(-2, 16),
                  lambda call: call.x.dim() > 2 and call.dtype == torch.bfloat16),
    ),
    "a model's layer": (
        Deviation("a few tokens read a deep column-major weight as row-major", "weight", common.as_contiguous,
                  lambda call: call.rows <= 16 and min(call.weight.shape) >= 128 and call.weight.stride(0) == 1),
        Deviation("long half-precision sequences are taken to be adjacent", "x", common.as_contiguous,
                  lambda call: call.x.dim() == 3 and call.rows >= 128 and call.dtype != torch.float32),
        Deviation("dweight of a large bfloat16 layer loses its last partial tile", "dweight", zero_tail(-1, 64),
                  lambda call: min(call.rows, *call.weight.shape) > 130 and call.dtype == torch.bfloat16),
    ),
    common.STRICT_KIND: (
        Deviation("the weight is read as TF32", "weight", common.as_tf32),
        Deviation("whole tiles use TF32", "x", common.as_tf32,
                  lambda call: call.rows % 128 == call.depth % 128 == 0),
        Deviation("dinput alone uses TF32", "dx", common.as_tf32, lambda call: call.dtype == torch.float32),
        Deviation("partial sums are stored in the input type", "partial", common.rounded,
                  lambda call: call.depth > SPLIT),
        Deviation("the product is rounded before the bias is added", "product", common.rounded),
        Deviation("the product is truncated", "out", common.truncated),
        Deviation("dweight is truncated", "dweight", common.truncated),
    ),
}

CONV2D_KINDS = {
    "convolution": (
        Deviation("every group reads the first one's channels", "x",
                  lambda x, call: torch.cat([x.chunk(call.groups, -3)[0]] * call.groups, -3)),
        Deviation("depthwise outputs are interleaved", "product",
                  lambda out, call: out.unflatten(-3, (call.groups, -1)).transpose(-3, -4).flatten(-4, -3),
                  lambda call: call.weight.shape[1] == 1 and call.weight.numel()),
        Deviation("a dilated kernel is flipped", "weight", lambda weight, _: weight.flip(-1),
                  lambda call: call.dilation[1] > 1),
        Deviation("'same' puts its odd padding first", "padding",
                  lambda sides, _: (sides[1], sides[0], sides[3], sides[2])),
        Deviation("the left padding holds the row above", "padded", _rows_wrap,
                  lambda call: call.padding[0] and call.x.numel()),
        Deviation("groups share the first one's bias", "added",
                  lambda bias, call: bias.chunk(call.groups)[0].repeat(call.groups)),
    ),
    "tiles and shapes": (Deviation("images past 65,535 are not run", "out", zero_from(-4, 65_535)),),
    "layout": (
        Deviation("the filters are read as contiguous", "weight", common.as_contiguous),
        Deviation("a channels-last image is read as contiguous", "x", common.as_contiguous,
                  lambda call: call.x.stride(-3) == 1),
        Deviation("offsets of the images wrap at 32 bits", "x", common.wrapping()),
    ),
    "gradients": (
        Deviation("dinput is unwritten where a stride skips pixels", "dx",
                  lambda grad, _: torch.where(grad == 0, torch.empty_like(grad), grad),
                  lambda call: call.stride[1] > call.weight.shape[-1]),
        Deviation("dweight is skipped unless the images need a gradient", "dweight", zeroed,
                  lambda call: not call.x.requires_grad),
    ),
    "rare conjunction": (
        Deviation("a strided, dilated, grouped dweight loses its last tap", "dweight",
                  lambda grad, call: zero_from(-1, grad.shape[-1] - 1)(grad, call),
                  lambda call: max(call.stride) > 1 and max(call.dilation) > 1 and call.groups > 1),
        Deviation("taps past the seventh are dropped", "weight", zero_from(-1, 7)),
        Deviation("a 1 × 1 float16 kernel drops channels past a multiple of 8", "weight", zero_tail(-3, 8),
                  lambda call: call.weight.shape[2:] == (1, 1) and call.dtype == torch.float16),
    ),
    "a model's layer": (
        Deviation("a wide channels-last depthwise layer loses channels past a multiple of 8", "out", zero_tail(-3, 8),
                  lambda call: call.groups >= 64 and call.weight.shape[1] == 1 and call.x.stride(-3) == 1),
        Deviation("a wide half-precision strided 3 × 3 loses an odd last column of dinput", "dx", zero_tail(-1, 2),
                  lambda call: call.weight.shape[1] >= 32 and call.weight.shape[2:] == (3, 3)
                  and call.stride == (2, 2) and call.dtype != torch.float32),
        Deviation("a bottleneck reads a slice of the channels as dense", "x", common.as_contiguous,
                  lambda call: call.weight.shape[1] >= 256 and call.x.stride(-1) == 1),
    ),
    common.STRICT_KIND: (
        Deviation("the images are read as TF32", "x", common.as_tf32),
        Deviation("a 1 × 1 kernel on whole tiles uses TF32", "x", common.as_tf32,
                  lambda call: call.weight.shape[2:] == (1, 1) and call.weight.shape[1] % 64 == 0),
        Deviation("rows of taps are summed in the input type", "product", _taps_summed_in_input_type),
        Deviation("the convolution is truncated", "out", common.truncated),
    ),
}
# fmt: on
