"""A convolution and its three gradients as products over patches, and the torch operators that hold them.

`padding` is each axis's total here, of which the smaller half comes first.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rudnn._ops.arguments import tf32_allowed
from rudnn._ops.gemm.operands import Operand
from rudnn._ops.gemm.patches import Window
from rudnn._ops.gemm.product import multiply
from rudnn._ops.operators import Operator
from rudnn.runtime import dense_strides


def _convolve(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> torch.Tensor:
    output = _empty_output(input, weight, bias, stride, padding, dilation, groups)
    _correlate(input, weight, bias, _window(weight, stride, padding, dilation), groups, output)
    return output


def _gradients(
    grad: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    wanted: list[bool],
) -> list[torch.Tensor]:
    """Those gradients of input, weight and bias that are `wanted`."""
    gradients = _empty_gradients(grad, input, weight, bias, stride, padding, dilation, groups, wanted)
    window, results = _window(weight, stride, padding, dilation), iter(gradients)
    if wanted[0]:
        _input_gradient(grad, weight, window, groups, next(results))
    if wanted[1]:
        _weight_gradient(grad, input, window, groups, next(results))
    if wanted[2]:
        by_pixel = Operand.of_images(grad, 1)
        ones = Operand.of_matrices(grad.new_ones(1, 1, by_pixel.shape[0]))
        multiply(ones, by_pixel, Operand.of_matrices(next(results)[None, None]), tf32=False)
    return gradients


def _correlate(
    images: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    window: Window,
    groups: int,
    out: torch.Tensor,
) -> None:
    patches = Operand.of_images(images, groups, window, (out.shape[2], out.shape[3]))
    multiply(patches, _filters(weight, groups).transpose(), Operand.of_images(out, groups), bias, tf32=_tf32())


def _filters(weight: torch.Tensor, groups: int) -> Operand:
    """One row for each filter, in the order of the patches' columns: a view of a channels-last weight, else a copy."""
    shape = (groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    return Operand.of_matrices(weight.permute(0, 2, 3, 1).reshape(shape))


def _weight_gradient(grad: torch.Tensor, input: torch.Tensor, window: Window, groups: int, out: torch.Tensor) -> None:
    patches = Operand.of_images(input, groups, window, (grad.shape[2], grad.shape[3]))
    multiply(Operand.of_images(grad, groups).transpose(), patches, _filters(out, groups), tf32=_tf32())


def _input_gradient(grad: torch.Tensor, weight: torch.Tensor, window: Window, groups: int, out: torch.Tensor) -> None:
    """Input pixels a stride apart are reached by the same taps, so each such lattice is a convolution of `grad`.

    That multiplies none of the zeros that a transposed convolution would put between `grad`'s pixels.
    """
    by_channel = weight.unflatten(0, (groups, weight.shape[0] // groups)).transpose(1, 2)
    for y, x in itertools.product(_phases(window, 0, out.shape[2]), _phases(window, 1, out.shape[3])):
        taps = by_channel[..., y.taps, x.taps].flatten(0, 1)
        reverse = Window((taps.shape[2], taps.shape[3]), (1, 1), (y.dilation, x.dilation), (y.origin, x.origin))
        _correlate(grad, taps, None, reverse, groups, out[:, :, y.pixels, x.pixels])


class _Phase(NamedTuple):
    """Along one axis: a lattice of input pixels, the taps that reach it, and where in the output they come from."""

    pixels: slice
    taps: slice
    dilation: int
    origin: int


def _phases(window: Window, axis: int, size: int) -> Iterator[_Phase]:
    taps, stride, dilation, origin = (
        part[axis] for part in (window.taps, window.stride, window.dilation, window.origin)
    )
    common = math.gcd(stride, dilation)
    for start in range(min(stride, size)):
        first = next((tap for tap in range(taps) if (start - origin - tap * dilation) % stride == 0), taps)
        source = (start - origin - first * dilation) // stride
        yield _Phase(slice(start, None, stride), slice(first, None, stride // common), -dilation // common, source)


def _window(weight: torch.Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> Window:
    origin = (-(padding[0] // 2), -(padding[1] // 2))
    return Window((weight.shape[2], weight.shape[3]), (stride[0], stride[1]), (dilation[0], dilation[1]), origin)


def _tf32() -> bool:
    """cuDNN's setting alone allows TF32 by default, and here float32 stays float32 until someone asks."""
    return tf32_allowed() and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _empty_images(shape: Any, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Channels last if either operand is, as in torch."""
    order = (0, 1, 2, 3)
    for _, channel, y, x in (input.stride(), weight.stride()):
        if 0 < channel <= x and channel < y:
            order = (0, 2, 3, 1)
    return input.new_empty_strided(shape, dense_strides(shape, order))


def _empty_output(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> torch.Tensor:
    axes = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    pixels = [(size + zeros - gap * (taps - 1) - 1) // step + 1 for size, taps, step, zeros, gap in axes]
    return _empty_images((input.shape[0], weight.shape[0], *pixels), input, weight)


def _empty_gradients(
    grad: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, bias: Any, *options: Any
) -> list[torch.Tensor]:
    wanted, gradients = options[-1], []
    if wanted[0]:
        gradients.append(_empty_images(input.shape, input, weight))
    if wanted[1]:
        gradients.append(torch.empty_like(weight, memory_format=torch.channels_last))
    if wanted[2]:
        gradients.append(bias.new_empty(bias.shape))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.geometry = inputs[3:]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    gradients = iter(_convolve_backward(grad, *ctx.saved_tensors, *ctx.geometry, wanted))
    return *(next(gradients) if needed else None for needed in wanted), None, None, None, None


convolve = Operator("conv2d", _convolve, _empty_output)
convolve.differentiate_by(_backward, _save)
_convolve_backward = Operator("conv2d_backward", _gradients, _empty_gradients)
_convolve_backward.forbid_gradient("rudnn.conv2d")
