"""Views that hide from a kernel where its operands live."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rudnn_reference.components._matrix import MatrixView

_VECTOR_BYTES = 16


class TensorMap(NamedTuple):
    """Stands for a TMA descriptor of tiles of this size."""

    rows: int
    cols: int


class TileState(NamedTuple):
    """Stands for a kernel argument that leaves out the buffer's length."""

    tensor: Tensor


@dataclass(frozen=True)
class TensorView:
    """A read-only view of any tensor. The buffer starts at the tensor's first element and ends with its storage."""

    tensor: Tensor
    descriptor: TensorMap | None = None
    knows_buffer: bool = True

    _writable: ClassVar[bool] = False

    @staticmethod
    def state(tensor: Tensor | None, *, fixed_width: bool = False) -> Tensor | None:
        """What a kernel is given. For the model that is the tensor, whatever is fixed at compile time."""
        return tensor

    @staticmethod
    def tile_state(tensor: Tensor | None, *, fixed_width: bool = False) -> TileState | None:
        """As `state`, but the view refuses `buffer_len`, `read`, `read_window` and `write`."""
        return None if tensor is None else TileState(tensor)

    @staticmethod
    def tensor_map(tensor: Tensor | None, rows: int, cols: int) -> TensorMap | None:
        """There is one for numbers in two to five axes, whose rows are distinct and made of whole 16-byte vectors."""
        if tensor is None or tensor.dtype == torch.bool or not 2 <= tensor.ndim <= 5:
            return None
        if not all(0 < size < 2**31 for size in tensor.shape) or (tensor.shape[-2] > 1 and tensor.stride(-2) == 0):
            return None
        narrowest = min(TensorView(tensor).vector_size(), cols)
        return TensorMap(rows, cols) if narrowest * tensor.element_size() == _VECTOR_BYTES else None

    @classmethod
    def new(cls, state: Tensor | TileState | None, tensor_map: TensorMap | None = None) -> Any:
        if isinstance(state, TileState):
            return cls(state.tensor.detach(), tensor_map, knows_buffer=False)
        return None if state is None else cls(state.detach(), tensor_map)

    def rank(self) -> int:
        return self.tensor.ndim

    def shape(self, axis: int) -> int:
        return self.tensor.shape[axis]

    def stride(self, axis: int) -> int:
        return self.tensor.stride(axis)

    def vector_size(self) -> int:
        """The widest that the address, the last axis and every stride in use allow."""
        tensor = self.tensor
        if tensor.ndim == 0 or tensor.stride(-1) != 1:
            return 1
        in_use = [tensor.stride(axis) for axis in range(tensor.ndim - 1) if tensor.shape[axis] > 1]
        counts = [tensor.data_ptr() // tensor.element_size(), tensor.shape[-1], *in_use]
        widths = (width for width in (1, 2, 4, 8, 16) if width * tensor.element_size() <= _VECTOR_BYTES)
        return max(width for width in widths if all(count % width == 0 for count in counts))

    def as_tensor_map(self) -> TensorMap | None:
        return self.descriptor

    def len(self) -> int:
        return self.tensor.numel() // self.vector_size()

    def buffer_len(self) -> int:
        if not self.knows_buffer:
            raise TypeError("the buffer's length is unknown: pass state, not tile_state")
        if not self.tensor.numel():  # no first element, so no buffer
            return 0
        stored = self.tensor.untyped_storage().nbytes() // self.tensor.element_size()
        return (stored - int(self.tensor.storage_offset())) // self.vector_size()

    def read(self, index: int) -> Tensor:
        """Vector `index` of the buffer, with no strides applied."""
        return self.read_window(index, index + 1)[0]

    def read_window(self, start: int, end: int, capacity: int | None = None) -> Tensor:
        """A copy of vectors `start` to `end` − 1, followed by zeros up to `capacity` vectors."""
        vectors = self._vectors(start, end)
        return torch.cat([vectors, vectors.new_zeros((capacity or end - start) - (end - start), self.vector_size())])

    def write(self, index: int, vector: Tensor) -> None:
        if not self._writable:
            raise TypeError("only a TensorOutput can be written")
        self._vectors(index, index + 1).copy_(vector)

    def matrix(self, index: tuple[int, ...] | None = None) -> MatrixView:
        """The last two axes at `index`, which has an entry for each other axis. Rank 1 gives one row."""
        leading, sizes = index or (), self.tensor.shape[-2:]
        if len(leading) + len(sizes) != self.rank():
            raise ValueError(f"index needs an entry for each leading axis of {tuple(self.tensor.shape)}, got {index}")
        axes = [*(torch.tensor([entry]) for entry in leading), *map(torch.arange, sizes)]
        cells = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        return MatrixView(self.tensor, cells.reshape(*(1, *sizes)[-2:], self.rank()), self._writable)

    def grouped(self, matrix: MatrixView, group: int) -> MatrixView:
        """`matrix`, one head of this view, together with the `group` − 1 heads after it, query by query."""
        cells = matrix.cells.repeat_interleave(group, 0)
        cells[..., -3] += torch.arange(group).repeat(matrix.rows)[:, None]
        return replace(matrix, cells=cells)

    def paged(self, head: int, table: MatrixView, length: int, page_size: int) -> MatrixView:
        """`length` rows of a (pages, heads, page_size, width) cache, in the pages that `table`'s one row lists."""
        listed = table.load_tile(0, 0, 1, table.cols).values.mid[0].clamp(0, self.shape(0) - 1)
        pages = [self.matrix((int(page), head)).cut_rows(0, page_size).cells for page in listed]
        return MatrixView(self.tensor, torch.cat(pages), self._writable).cut_rows(0, length)

    def _vectors(self, start: int, end: int) -> Tensor:
        if not 0 <= start <= end <= self.buffer_len():
            raise IndexError(f"vectors {start} to {end - 1} are not all within a buffer of {self.buffer_len()}")
        width = self.vector_size()
        return self.tensor.as_strided((self.buffer_len(), width), (width, 1))[start:end]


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

    _writable = True
