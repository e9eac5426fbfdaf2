"""The model of `rudnn.conv2d`: a matrix product of the weights with the image's patches, group by group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_reference._ball import Ball
from rudnn_reference._ops.products import cast, in_pieces, reshaped, sum_of_products
from rudnn_reference._precision import STRICT, Precision

Pair = tuple[int, int]


@dataclass(frozen=True)
class Patches:
    """Where the kernel's taps fall. Every pair is (height, width)."""

    image: Pair
    kernel: Pair
    stride: Pair
    dilation: Pair
    before: Pair
    after: Pair
    groups: int

    @classmethod
    def of(
        cls,
        image: Sequence[int],
        kernel: Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> "Patches":
        if isinstance(padding, str):
            reach = [gap * (taps - 1) for gap, taps in zip(_pair(dilation), kernel, strict=True)]
            total = {"same": reach, "valid": [0, 0]}[padding]
            before, after = _pair([both // 2 for both in total]), _pair([both - both // 2 for both in total])
        else:
            before = after = _pair(padding)
        return cls(_pair(image), _pair(kernel), _pair(stride), _pair(dilation), before, after, groups)

    @property
    def padded(self) -> Pair:
        return _pair([sum(parts) for parts in zip(self.before, self.image, self.after, strict=True)])

    @property
    def output(self) -> Pair:
        axes = zip(self.padded, self.kernel, self.dilation, self.stride, strict=True)
        return _pair([(size - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, step in axes])

    @property
    def margins(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom, as `functional.pad` takes them."""
        return self.before[1], self.after[1], self.before[0], self.after[0]

    def cut(self, images: Tensor) -> Tensor:
        """(N, C, H, W) to (N, groups, a group's channels × taps, output pixels)."""
        padded = functional.pad(images, self.margins)
        return self.grouped(functional.unfold(padded, self.kernel, self.dilation, stride=self.stride))

    def paste(self, patches: Tensor) -> Tensor:
        """The transpose of `cut`: add every tap to the pixel that it came from."""
        padded = functional.fold(patches.flatten(1, 2), self.padded, self.kernel, self.dilation, stride=self.stride)
        return padded.narrow(2, self.before[0], self.image[0]).narrow(3, self.before[1], self.image[1])

    def grouped(self, tensor: Tensor, axis: int = 1) -> Tensor:
        return tensor.unflatten(axis, (self.groups, tensor.shape[axis] // self.groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    precision: Precision = STRICT,
    grad_out: Tensor | None = None,
) -> dict[str, Ball]:
    """torch's conv2d as "out"; with `grad_out`, also "dinput", "dweight" and "dbias".

    Each image's "out" and "dinput" depend on that image alone, so a sample of a large batch can be checked by itself.
    """
    dtype, images = input.dtype, input if input.ndim == 4 else input[None]
    patches = Patches.of(images.shape[2:], weight.shape[2:], stride, padding, dilation, groups)
    filters = patches.grouped(weight.flatten(1), axis=0)
    start = None if bias is None else patches.grouped(bias.detach()[:, None], axis=0)

    out = sum_of_products(
        lambda left, right: left @ patches.cut(right),
        filters,
        images,
        terms=filters.shape[-1],
        precision=precision,
        start=start,
    )
    if start is not None:
        out = in_pieces(out, out.mid - start, torch.clone, 1, precision.held_in(dtype))
    balls = {"out": cast(out, dtype)}
    shapes = {"out": (*input.shape[:-3], weight.shape[0], *patches.output)}
    if grad_out is not None:
        upstream = grad_out.detach().reshape(out.shape)
        balls["dinput"] = cast(_input_gradient(upstream, filters.detach(), patches, precision), dtype)
        balls["dweight"] = cast(_weight_gradient(upstream, images.detach(), patches, precision), dtype)
        shapes |= {"dinput": input.shape, "dweight": weight.shape}
        if bias is not None:
            balls["dbias"], shapes["dbias"] = cast(_bias_gradient(upstream, precision), bias.dtype), bias.shape
    return {name: reshaped(ball, shapes[name]) for name, ball in balls.items()}


def _input_gradient(upstream: Tensor, filters: Tensor, patches: Patches, precision: Precision) -> Ball:
    """Eager code writes the gradient of the patches, and then adds up their taps."""
    taps, held_in = math.prod(patches.kernel), precision.held_in(filters.dtype)
    total = sum_of_products(
        lambda left, right: patches.paste(left @ right),
        filters.mT,
        upstream,
        terms=filters.shape[1] * taps,
        precision=precision,
    )
    if taps == 1 or held_in == torch.float32:
        return total
    return in_pieces(total, filters.mT.double() @ upstream.double(), patches.paste, taps, held_in)


def _weight_gradient(upstream: Tensor, images: Tensor, patches: Patches, precision: Precision) -> Ball:
    """Eager code adds it up image by image."""
    batch, held_in = len(images), precision.held_in(images.dtype)

    def per_image(left: Tensor, right: Tensor) -> Tensor:
        return left @ patches.cut(right).mT

    total = sum_of_products(
        lambda left, right: per_image(left, right).sum(0),
        upstream,
        images,
        terms=batch * upstream.shape[-1],
        precision=precision,
    )
    if batch <= 1 or held_in == torch.float32:
        return total
    return in_pieces(total, per_image(upstream.double(), images.double()), _over_images, batch, held_in)


def _bias_gradient(upstream: Tensor, precision: Precision) -> Ball:
    """Eager code adds this up image by image too."""
    batch, pixels = len(upstream), upstream.shape[-1]
    total = sum_of_products(
        lambda left, right: (left @ right).sum(0),
        upstream,
        upstream.new_ones(pixels),
        terms=batch * pixels,
        precision=STRICT,
    )
    if batch <= 1:
        return total
    return in_pieces(total, upstream.double().sum(-1), _over_images, batch, precision.held_in(upstream.dtype))


def _over_images(pieces: Tensor) -> Tensor:
    return pieces.sum(0)


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
