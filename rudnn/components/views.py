"""Views that hide from a kernel where its operands live."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rudnn.components._geometry import constant, doubled_plus_one, geometry
from rudnn.components._matrix import MatrixView, PagedRows
from rudnn.runtime import Component, Value, builtin, trips_driver

_VECTOR_BYTES = 16
_MAX_DESCRIPTOR_RANK = 5


class TensorView(Component):
    """A read-only view of any tensor, such as a block table or a bias. Its subclasses name the common roles.

    On the host, `state` and `tensor_map` make a kernel's arguments. In the kernel, `new` makes the view.
    """

    pointer: Value
    descriptor: Value
    vector: int
    wide: bool
    writable: bool
    buffer_scalars: Value  # doubled, like the next two; None if made from `tile_state`
    sizes: Value
    strides: Value

    _is_output = False

    @staticmethod
    def state(tensor: torch.Tensor | None, *, fixed_width: bool = False) -> tuple[Value, ...] | None:
        """The tensor as one kernel argument, with no copy. `fixed_width` compiles its last size into the kernel."""
        if tensor is None:
            return None
        buffer_scalars = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
        if tensor.numel() == 0:
            buffer_scalars = 0  # torch gives it a null address
        return (*_tile_state(tensor, fixed_width), doubled_plus_one(buffer_scalars))

    @staticmethod
    def tile_state(tensor: torch.Tensor | None, *, fixed_width: bool = False) -> tuple[Value, ...] | None:
        """A cheaper `state`, for a kernel that calls none of `buffer_len`, `read`, `read_window` and `write`."""
        return None if tensor is None else _tile_state(tensor, fixed_width)

    @staticmethod
    def tensor_map(tensor: torch.Tensor | None, rows: int, cols: int) -> TensorDescriptor | None:
        """A descriptor for rows × cols tiles of the last two axes where layout and GPU permit one, else None."""
        if tensor is None or not 2 <= tensor.dim() <= _MAX_DESCRIPTOR_RANK or tensor.numel() == 0:
            return None
        if tensor.dtype == torch.bool or not loads_whole_vectors(tensor) or cols < widest_vector(tensor):
            return None
        facts = geometry(tensor.shape, tensor.stride())
        if facts.descriptor_sizes[-2] != tensor.shape[-2] or max(tensor.shape) >= 2**31:  # rows cannot be repeated
            return None
        if trips_driver(tensor):
            return None
        block = [1] * (tensor.dim() - 2) + [rows, cols]
        return TensorDescriptor(tensor, facts.descriptor_sizes, facts.descriptor_strides, block)

    @classmethod
    @builtin
    def new(cls, state: Value, tensor_map: Value = None, _semantic: Value = None) -> Value:
        """A view of what `state` described, or None for None."""
        if state is None or isinstance(state, tl.constexpr):
            return None
        pointer, vector, wide, *axes = state
        # Sizes and strides pair up. None cannot mark a missing length: Triton 3.6 fails on `is None` for such a tuple.
        buffer_scalars = axes.pop() if len(axes) % 2 else None
        sizes, strides = tuple(axes[: len(axes) // 2]), tuple(axes[len(axes) // 2 :])
        fields = (pointer, tensor_map, vector, wide, cls._is_output, buffer_scalars, sizes, strides)
        return cls(*fields, _semantic=_semantic)

    # Plain methods, so that what is known at compile time stays so.

    def rank(self) -> int:
        return tl.constexpr(len(self.sizes))

    def shape(self, axis: int, _semantic: Value = None) -> Value:
        return _halved(self.sizes[axis], _semantic)

    def stride(self, axis: int, _semantic: Value = None) -> Value:
        return _halved(self.strides[axis], _semantic)

    def vector_size(self) -> int:
        return self.vector

    def as_tensor_map(self) -> Value:
        return self.descriptor

    @triton.jit
    def len(self) -> Value:
        scalars = tl.cast(1, tl.int64)
        for axis in tl.static_range(self.rank()):
            scalars *= self.shape(axis)
        return scalars // self.vector

    @triton.jit
    def buffer_len(self) -> Value:
        tl.static_assert(self.buffer_scalars is not None, "the buffer's length is unknown: pass state, not tile_state")
        return (self.buffer_scalars >> 1) // self.vector

    @triton.jit
    def read(self, index: Value) -> Value:
        """Vector `index` of the buffer, with no strides applied; zeros outside the buffer."""
        return tl.reshape(self.read_window(index, index + 1, 1), (self.vector,))

    @triton.jit
    def read_window(self, start: Value, end: Value, capacity: tl.constexpr) -> Value:
        """Vectors `start` to `end` − 1 as the first rows of a capacity × vector_size block, and zeros after them."""
        index = tl.cast(start, tl.int64) + tl.arange(0, capacity)[:, None]
        inside = (index >= 0) & (index < end) & (index < self.buffer_len())
        return tl.load(self.pointer + index * self.vector + tl.arange(0, self.vector)[None, :], inside, 0)

    @triton.jit
    def write(self, index: Value, vector: Value) -> None:
        tl.static_assert(self.writable, "only a TensorOutput can be written")
        pointers = self.pointer + tl.cast(index, tl.int64) * self.vector + tl.arange(0, self.vector)
        tl.store(pointers, vector.to(self.pointer.dtype.element_ty), (index >= 0) & (index < self.buffer_len()))

    @triton.jit
    def matrix(self, index: Value = None) -> Value:
        """The last two axes at `index`, a tuple with an entry for each other axis. Rank 1 gives one row."""
        leading: tl.constexpr = 0 if index is None else len(index)
        tl.static_assert(leading == self.rank() - 2 or self.rank() == 1, "index needs an entry for each leading axis")
        base = self.pointer
        coordinates = ()
        for axis in tl.static_range(leading):
            base += tl.cast(index[axis], tl.int64) * self._whole_vectors(self.stride(axis))
            if self.descriptor is not None:
                coordinates += (tl.where(self.stride(axis) == 0, 0, index[axis]).to(tl.int32),)  # type: ignore
        last: tl.constexpr = self.rank() - 1
        return MatrixView(
            base=base,
            rows=self.shape(last - 1) if last > 0 else 1,
            cols=self._whole_vectors(self.shape(last)),
            row_stride=self._whole_vectors(self.stride(last - 1)) if last > 0 else 0,
            col_stride=self.stride(last),
            wide=self.wide,
            writable=self.writable,
            first_row=None,
            row_map=None,
            descriptor=self.descriptor,
            descriptor_index=coordinates,
            descriptor_row=None,
        )

    @triton.jit
    def grouped(self, matrix: Value, group: tl.constexpr) -> Value:
        """`matrix`, one head of this view, together with the `group` − 1 heads after it, query by query."""
        if group == 1:
            return matrix
        else:
            return matrix.group_heads(group, self._whole_vectors(self.stride(self.rank() - 3)))

    @triton.jit
    def paged(self, head: Value, table: Value, length: Value, page_size: tl.constexpr) -> Value:
        """`length` rows of a (pages, heads, page_size, width) cache. `table` is a matrix whose row lists the pages."""
        row_map = PagedRows(table, page_size, self.shape(0), self._whole_vectors(self.stride(0)))
        return self.matrix((0, head)).replace(rows=length, row_map=row_map, descriptor=None)

    @triton.jit
    def _whole_vectors(self, scalars: Value) -> Value:
        """The same number, in a form from which the compiler sees that wide accesses are safe."""
        return scalars if self.vector == 1 else scalars // self.vector * self.vector


class TensorQuery(TensorView):
    """A read-only view of the queries."""


class TensorKey(TensorView):
    """A read-only view of the keys."""


class TensorValue(TensorView):
    """A read-only view of the values."""


class TensorMask(TensorView):
    """A read-only view of a mask."""


class TensorOutput(TensorView):
    """The one view that can be written."""

    _is_output = True


def _tile_state(tensor: torch.Tensor, fixed_width: bool) -> tuple[Value, ...]:
    facts = geometry(tensor.shape, tensor.stride())
    axes = list(facts.axes)
    if fixed_width and axes:
        axes[tensor.dim() - 1] = constant(doubled_plus_one(tensor.shape[-1]))
    return (tensor, constant(widest_vector(tensor)), constant(facts.wide), *axes)


def _halved(number: Value, semantic: Value) -> Value:
    return number.__rshift__(1, _semantic=semantic) if isinstance(number, tl.tensor) else number >> 1


def loads_whole_vectors(tensor: torch.Tensor) -> bool:
    return widest_vector(tensor) * tensor.element_size() == _VECTOR_BYTES


def widest_vector(tensor: torch.Tensor) -> int:
    """The most scalars, up to 16 bytes, that the address, the width and every stride in use are multiples of."""
    item = tensor.element_size()
    start = tensor.data_ptr() % _VECTOR_BYTES // item
    bits = _VECTOR_BYTES // item | start | geometry(tensor.shape, tensor.stride()).granules
    return bits & -bits
