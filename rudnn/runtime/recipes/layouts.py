"""The sizes and strides of views, as torch gives them, in arithmetic that also takes symbols. No size is 0."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rudnn.runtime.recipes.symbols import UnrecordableError


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """For a tensor without gaps whose axes lie in this order, outermost first."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


class Layout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0  # in elements

    @staticmethod
    def dense(shape: Sequence[Any], order: Sequence[int] | None = None) -> "Layout":
        return Layout(tuple(shape), tuple(dense_strides(shape, order or range(len(shape)))))

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, Layout.dense(self.shape).strides, strict=True)
        return all(stride == dense or size == 1 for size, stride, dense in axes)

    def span(self) -> Any:
        """The elements from the first to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def axis(self, number: int) -> int:
        return range(len(self.shape))[number]

    def permuted(self, order: Sequence[int]) -> "Layout":
        return Layout(tuple(self.shape[at] for at in order), tuple(self.strides[at] for at in order), self.offset)

    def indexed(self, index: tuple[Any, ...]) -> "Layout":
        """By integers, slices, None and an ellipsis."""
        layout, axis = self, 0
        for item in index:
            if item is Ellipsis:
                axis += len(self.shape) - sum(each is not None and each is not Ellipsis for each in index)
            elif item is None:
                stride = layout.shape[axis] * layout.strides[axis] if axis < len(layout.shape) else 1
                layout, axis = layout._spliced(axis, axis, (1,), (stride,)), axis + 1
            elif isinstance(item, slice):
                layout, axis = layout._sliced(axis, item), axis + 1
            elif isinstance(item, int) and not isinstance(item, bool) and 0 <= item < layout.shape[axis]:
                layout = layout._spliced(axis, axis + 1, (), (), item * layout.strides[axis])
            else:
                raise UnrecordableError(f"an index of type {type(item).__name__}, or out of range")
        return layout

    def expanded(self, sizes: Sequence[Any]) -> "Layout":
        added = len(sizes) - len(self.shape)
        if added < 0:
            raise UnrecordableError("too few sizes to expand to")
        shape: list[Any] = []
        strides: list[Any] = []
        for axis in reversed(range(len(sizes))):
            if axis >= added:
                size, stride = self.shape[axis - added], self.strides[axis - added]
            else:
                size, stride = 1, shape[0] * strides[0] if self.shape else 0
            if sizes[axis] != -1 and sizes[axis] != size:
                if size != 1:
                    raise UnrecordableError("only an axis of size 1 can be expanded")
                size, stride = sizes[axis], 0
            shape.insert(0, size)
            strides.insert(0, stride)
        return Layout(tuple(shape), tuple(strides), self.offset)

    def completed(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """Sizes for as many elements, with any −1 worked out."""
        count, known = math.prod(self.shape), math.prod(size for size in sizes if size != -1)
        shape = tuple(count // known if size == -1 else size for size in sizes)
        if math.prod(shape) != count:
            raise UnrecordableError("a new shape has another number of elements")
        return shape

    def viewed(self, shape: tuple[Any, ...]) -> "Layout | None":
        """None if it needs a copy. Each run of axes that are evenly spaced is shared out among the new axes."""
        strides, left = [1] * len(shape), len(shape)
        count, step = 1, self.strides[-1] if self.shape else 1
        for axis in reversed(range(len(self.shape))):
            count *= self.shape[axis]
            if axis > 0 and (self.strides[axis - 1] == count * step or self.shape[axis - 1] == 1):
                continue
            covered = 1
            while left > 0 and (covered < count or shape[left - 1] == 1):
                left -= 1
                strides[left], covered = covered * step, covered * shape[left]
            if covered != count:
                return None
            count, step = 1, self.strides[axis - 1]
        return Layout(shape, tuple(strides), self.offset)

    def _sliced(self, axis: int, part: slice) -> "Layout":
        size, stride, step = self.shape[axis], self.strides[axis], 1 if part.step is None else part.step
        start, stop = 0 if part.start is None else part.start, size if part.stop is None else min(part.stop, size)
        if start < 0 or stop < 0 or step < 1:
            raise UnrecordableError("a slice with negative numbers")
        length = (stop - start + (step - 1)) // step
        return self._spliced(axis, axis + 1, (length,), (stride * step,), start * stride)

    def _spliced(self, start: int, stop: int, sizes: Any, steps: Any, skipped: Any = 0) -> "Layout":
        shape, strides, offset = self
        return Layout(
            (*shape[:start], *sizes, *shape[stop:]), (*strides[:start], *steps, *strides[stop:]), offset + skipped
        )
