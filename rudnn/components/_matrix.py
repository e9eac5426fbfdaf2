"""One matrix of a tensor, as tiles. Dense, packed, grouped and paged storage differ only in where a row lies."""

import triton
import triton.language as tl

from rudnn.components.softmax import RowWise
from rudnn.components.tile import Tile
from rudnn.runtime import Component, Value


class GroupedRows(Component):
    """Row r is row r // group of head r % group."""

    group: int
    head_stride: Value

    @triton.jit
    def offsets(self, rows: Value, row_stride: Value) -> Value:
        return (rows // self.group).to(tl.int64) * row_stride + (rows % self.group).to(tl.int64) * self.head_stride


class PagedRows(Component):
    """Row r is row r % page_size of the page that the table names. Page numbers are clamped to the cache."""

    table: Value
    page_size: int
    page_count: Value
    page_stride: Value

    @triton.jit
    def offsets(self, rows: Value, row_stride: Value) -> Value:
        entries = tl.minimum(rows // self.page_size, self.table.cols - 1)
        pages = tl.load(self.table.base + entries.to(tl.int64) * self.table.col_stride)
        pages = tl.minimum(tl.maximum(pages, 0), self.page_count - 1)
        return pages.to(tl.int64) * self.page_stride + (rows % self.page_size).to(tl.int64) * row_stride


class MatrixView(Component):
    """Tiles are addressed by their first row and column, which are not negative. Cells past the edges read as 0."""

    base: Value
    rows: Value
    cols: Value
    row_stride: Value
    col_stride: Value
    wide: bool  # offsets within the matrix need 64 bits
    writable: bool
    first_row: Value  # tiles read zeros before it, unless they are `inside`; or None
    row_map: Value  # None when rows are evenly spaced
    descriptor: Value
    descriptor_index: Value  # along the leading axes
    descriptor_row: Value  # where a cut matrix starts; None while its edges are the descriptor's own

    @triton.jit
    def cut_rows(self, first: Value, count: Value) -> Value:
        """Only `count` rows from `first`, such as one packed sequence. They must lie within the matrix."""
        tl.static_assert(self.row_map is None, "cut the rows before grouping or paging them")
        start = first if self.descriptor_row is None else self.descriptor_row + first
        base = self.base + tl.cast(first, tl.int64) * self.row_stride
        return self.replace(base=base, rows=count, descriptor_row=start)

    @triton.jit
    def cut_cols(self, first: Value, count: Value = None) -> Value:
        """The columns from `first` on, or only `count` of them."""
        base = self.base + tl.cast(first, tl.int64) * self.col_stride
        return self.replace(base=base, cols=self.cols - first if count is None else count, descriptor=None)

    @triton.jit
    def group_heads(self, group: tl.constexpr, head_stride: Value) -> Value:
        """This head and the next `group` − 1 as one matrix, query by query."""
        return self.replace(rows=self.rows * group, row_map=GroupedRows(group, head_stride), descriptor=None)

    @triton.jit
    def load_tile(
        self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr, inside: tl.constexpr = False
    ) -> Value:
        """`inside` promises that all the tile's rows exist, and saves checking them."""
        if self.descriptor is not None and (inside or (self.descriptor_row is None and self.first_row is None)):
            return Tile.new(tl.reshape(self.descriptor.load(self.coordinates(row, col)), (rows, cols)))
        else:
            pointers, exists = self._cells(row, col, rows, cols, inside)
            return Tile.new(tl.load(pointers, exists, 0))

    @triton.jit
    def store_tile(self, row: Value, col: Value, tile: Value) -> None:
        tl.static_assert(self.writable, "only a TensorOutput can be written")
        values = tile.values.to(self.base.dtype.element_ty)
        if self.descriptor is not None and self.descriptor_row is None:
            self.descriptor.store(self.coordinates(row, col), tl.reshape(values, self.descriptor.block_shape))
        else:
            pointers, exists = self._cells(row, col, values.shape[0], values.shape[1], False)
            tl.store(pointers, values, exists)

    @triton.jit
    def load_rowwise(self, row: Value, col: Value, rows: tl.constexpr, inside: tl.constexpr = False) -> Value:
        """Part of one column."""
        base, offsets = self._row_starts(row, col, rows)
        if inside:
            return RowWise(tl.load(base + offsets))
        else:
            return RowWise(tl.load(base + offsets, row + tl.arange(0, rows) < self.rows, 0))

    @triton.jit
    def store_rowwise(self, row: Value, col: Value, rowwise: Value) -> None:
        tl.static_assert(self.writable, "only a TensorOutput can be written")
        rows: tl.constexpr = rowwise.values.shape[0]
        base, offsets = self._row_starts(row, col, rows)
        tl.store(base + offsets, rowwise.values.to(self.base.dtype.element_ty), row + tl.arange(0, rows) < self.rows)

    @triton.jit
    def coordinates(self, row: Value, col: Value) -> Value:
        """Of a tile, for the descriptor."""
        if self.descriptor_row is not None:
            row += self.descriptor_row
        return self.descriptor_index + (tl.cast(row, tl.int32), tl.cast(col, tl.int32))  # noqa: RUF005

    @triton.jit
    def _row_starts(self, row: Value, col: Value, rows: tl.constexpr) -> Value:
        """A scalar address and each row's offset from it. Even rows keep the same offsets from tile to tile."""
        base = self.base + tl.cast(col, tl.int64) * self.col_stride
        if self.row_map is None:
            base += tl.cast(row, tl.int64) * self.row_stride
            return base, self._range(rows) * self.row_stride
        else:
            return base, self.row_map.offsets(row + tl.arange(0, rows), self.row_stride)

    @triton.jit
    def _cells(self, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr, inside: tl.constexpr) -> Value:
        base, offsets = self._row_starts(row, col, rows)
        exists = (col + tl.arange(0, cols) < self.cols)[None, :]
        if not inside:
            exists &= (row + tl.arange(0, rows) < self.rows)[:, None]
            if self.first_row is not None:
                exists &= (row + tl.arange(0, rows) >= self.first_row)[:, None]
        return base + (offsets[:, None] + (self._range(cols) * self.col_stride)[None, :]), exists

    @triton.jit
    def _range(self, size: tl.constexpr) -> Value:
        return tl.arange(0, size).to(tl.int64 if self.wide else tl.int32)
