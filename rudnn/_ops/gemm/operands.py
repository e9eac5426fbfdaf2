"""A product's operands on the host: views of the caller's tensors as one matrix for each group."""

from itertools import pairwise
from typing import NamedTuple, Self

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from rudnn._ops.gemm.kernels import Storage
from rudnn._ops.gemm.patches import PatchConfig, Window
from rudnn.components import TensorView
from rudnn.components.views import loads_whole_vectors
from rudnn.runtime import interned

_POINTWISE = Window()
_storage, _patch_config = interned(Storage), interned(PatchConfig)


class Operand(NamedTuple):
    tensor: torch.Tensor  # (groups, rows, cols), or (groups, images, height, width, channels) for patches
    shape: tuple[int, int]  # of one group's matrix, as the product sees it
    transposed: bool = False
    patches: PatchConfig | None = None
    pixels: tuple[int, int] | None = None

    @classmethod
    def of_matrices(cls, tensor: torch.Tensor) -> Self:
        """Column-major matrices are loaded as their transposes, which keeps the loads wide."""
        _, rows, cols = tensor.shape
        if tensor.stride(2) != 1 and tensor.stride(1) == 1:
            return cls(tensor.mT, (rows, cols), transposed=True)
        return cls(tensor, (rows, cols))

    @classmethod
    def of_images(
        cls, images: torch.Tensor, groups: int, window: Window = _POINTWISE, pixels: tuple[int, int] | None = None
    ) -> Self:
        """The patches of (N, C, H, W) images under an output of `pixels`. By default, each pixel's own channels."""
        count, channels, height, width = images.shape
        image_stride, channel_stride, y_stride, x_stride = images.stride()
        channels //= groups
        pixels = pixels or (height, width)
        shape = (count * pixels[0] * pixels[1], window.taps[0] * window.taps[1] * channels)
        if 0 in shape:
            return cls(images.new_empty(groups, *shape), shape)
        if (window.taps, window.stride, window.origin, pixels) == ((1, 1), (1, 1), (0, 0), (height, width)):
            pixel_stride = _even_spacing((count, height, width), (image_stride, y_stride, x_stride))
            if pixel_stride is not None:
                strides = (channels * channel_stride, pixel_stride, channel_stride)
                return cls(images.as_strided((groups, *shape), strides), shape)
        tensor = images.as_strided(
            (groups, count, height, width, channels),
            (channels * channel_stride, image_stride, y_stride, x_stride, channel_stride),
        )
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
        run = None if window.taps == (1, 1) else channels
        patches = _patch_config(window, run, pixel_axis=int(x_stride < channel_stride), wide=span >= 2**31)
        return cls(tensor, shape, patches=patches, pixels=pixels)

    def transpose(self) -> Self:
        return self._replace(shape=self.shape[::-1], transposed=not self.transposed)

    @property
    def storage(self) -> Storage:
        return _storage(self.transposed, self.patches)

    @property
    def loads_whole_vectors(self) -> bool:
        return loads_whole_vectors(self.tensor)

    def tensor_map(self, rows: int, cols: int) -> TensorDescriptor | None:
        if self.patches is not None:
            return None
        return TensorView.tensor_map(self.tensor, *((cols, rows) if self.transposed else (rows, cols)))


def _even_spacing(sizes: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The one stride that steps through all these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return axes[-1][1] if axes else 0
    return None
