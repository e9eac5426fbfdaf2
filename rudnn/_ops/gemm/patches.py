"""Images seen as the im2col matrix that is never built: a row for each output pixel, a column for each tap."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rudnn.components import Tile
from rudnn.runtime import Component, Constant, Value


@dataclass(frozen=True)
class Window(Constant):
    """Along each axis, tap t of output pixel p lies at p · stride + t · dilation + origin. Pairs are (y, x)."""

    taps: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)  # negative for the input's gradient
    origin: tuple[int, int] = (0, 0)  # minus the padding


@dataclass(frozen=True)
class PatchConfig(Constant):
    window: Window
    # Known at compile time, so that the compiler sees runs of channels and loads them as vectors.
    # None for a window of one tap, whose columns are all one run.
    channels: int | None
    pixel_axis: int  # of a tile in flight: a warp's lanes run along axis 1, which should be the one dense in memory
    wide: bool  # offsets within a group need 64 bits


class PatchView(Component):
    """One group of a (groups, images, height, width, channels) view. Columns run over (tap y, tap x, channel)."""

    images: Value
    group: Value
    pixels: Value  # the output's (height, width); a width that Triton sees to be a multiple of 16 saves registers
    config: PatchConfig

    @triton.jit
    def load_tile(self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
        """Padding reads as 0, as do cells past the matrix's edges."""
        pointers, exists = self._cells(row, col, rows, cols)
        return self._oriented(Tile.new(tl.load(pointers, exists, 0)))

    @triton.jit
    def store_tile(self, row: Value, col: Value, tile: Value) -> None:
        pointers, exists = self._cells(row, col, tile.values.shape[0], tile.values.shape[1])
        tl.store(pointers, self._oriented(tile.to(self.images.pointer.dtype.element_ty)).values, exists)

    @triton.jit
    def _oriented(self, tile: Value) -> Value:
        if self.config.pixel_axis == 0:
            return tile
        else:
            return tile.transposed()

    @triton.jit
    def _cells(self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
        window: tl.constexpr = self.config.window
        image, y, x = _unravel(row + tl.arange(0, rows), self.pixels[0], self.pixels[1])
        if self.config.channels is None:
            tap_x, channel = tl.zeros((cols,), tl.int32), col + tl.arange(0, cols)
            tap_y = 1 - (channel < self.images._whole_vectors(self.images.shape(4))).to(tl.int32)  # 1 is past the edge
        else:
            tap_y, tap_x, channel = _unravel(col + tl.arange(0, cols), window.taps[1], self.config.channels)
        y = y * window.stride[0] + window.origin[0]
        x = x * window.stride[1] + window.origin[1]
        down, across = tap_y * window.dilation[0], tap_x * window.dilation[1]

        # A cell's address is a pixel's part plus a tap's, so a loop over either recomputes only that part.
        by_pixel = self._offsets(image, 1) + self._offsets(y, 2) + self._offsets(x, 3)
        by_tap = self._offsets(down, 2) + self._offsets(across, 3) + self._offsets(channel, 4)
        base = self.images.pointer + self._offsets(tl.cast(self.group, tl.int64), 0)
        exists = self._per_pixel(image < self.images.shape(1)) & self._per_tap(tap_y < window.taps[0])
        exists &= _within(self._per_pixel(y) + self._per_tap(down), self.images.shape(2))
        exists &= _within(self._per_pixel(x) + self._per_tap(across), self.images.shape(3))
        return base + (self._per_pixel(by_pixel) + self._per_tap(by_tap)), exists

    @triton.jit
    def _offsets(self, index: Value, axis: tl.constexpr) -> Value:
        if self.config.wide:
            index = index.to(tl.int64)
        if axis == 4:
            return index * self.images.stride(axis)
        else:
            return index * self.images._whole_vectors(self.images.stride(axis))

    @triton.jit
    def _per_pixel(self, values: Value) -> Value:
        return tl.expand_dims(values, 1 - self.config.pixel_axis)

    @triton.jit
    def _per_tap(self, values: Value) -> Value:
        return tl.expand_dims(values, self.config.pixel_axis)


@triton.jit
def _unravel(index: Value, middle: Value, inner: Value) -> Value:
    """Unsigned division is the cheaper one."""
    index, middle, inner = index.to(tl.uint32), tl.cast(middle, tl.uint32), tl.cast(inner, tl.uint32)
    outer = index // inner
    return (outer // middle).to(tl.int32), (outer % middle).to(tl.int32), (index % inner).to(tl.int32)


@triton.jit
def _within(position: Value, size: Value) -> Value:
    """0 ≤ position < size, in one comparison."""
    return position.to(tl.uint32) < tl.cast(size, tl.uint32)
