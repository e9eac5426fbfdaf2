"""A boolean mask packed into bits, with a summary of each block from which any plan can class its tiles."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rudnn._ops.arguments import is_dtensor, require_tensor
from rudnn._ops.operators import Operator
from rudnn._ops.sizes import cdiv
from rudnn._ops.torch_masks import load_hidden
from rudnn.components import TensorMask, TensorOutput, Tile
from rudnn.runtime import Plan, Value, launch

BLOCK = tl.constexpr(16)  # the side of a block: the smallest tile
WORD = tl.constexpr(32)
SOME_KEPT = tl.constexpr(1)
SOME_HIDDEN = tl.constexpr(2)
_TILE_ROWS = 4 * BLOCK.value
_TILE_COLS = 16 * BLOCK.value


@dataclass(frozen=True, eq=False, repr=False)
class PreparedMask:
    """What `prepare_mask` returns. Its contents are private."""

    _shape: tuple[int, ...]
    _bits: Tensor  # int32 (B, H, rows, words); a set bit hides
    _blocks: Tensor  # int8 (B, H, row blocks, column blocks) of SOME_KEPT | SOME_HIDDEN

    def __repr__(self) -> str:
        return f"PreparedMask(shape={self._shape}, device={self._bits.device})"


def prepare_mask(mask: Tensor) -> PreparedMask:
    """A snapshot of a boolean mask (True keeps) to pass as `mask=` to any number of `attention` calls.

    It takes a bit per cell, and lets those calls skip hidden tiles without looking at the mask again.
    """
    require_tensor("mask", mask, (torch.bool,))
    if is_dtensor(mask):
        raise TypeError("mask is a DTensor: pass it to attention as it is, or prepare the whole mask on every rank")
    if mask.dim() > 4:
        raise ValueError(f"mask must broadcast to (B, Hq, Lq, Lk), got shape {tuple(mask.shape)}")
    return PreparedMask(tuple(mask.shape), *_pack_op(mask[(None,) * (4 - mask.dim())]))


def pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The bits and the blocks of a mask of four axes."""
    bits, blocks = _allocate(mask)
    source = _unexpanded(mask)
    batch, heads, rows, cols = source.shape
    plan = Plan(rows=_TILE_ROWS if rows > 1 else BLOCK.value, cols=_TILE_COLS)
    row_tiles, col_tiles = cdiv(rows, plan.rows), cdiv(cols, plan.cols)
    if cols == 1:
        source = source.expand(-1, -1, -1, WORD.value)  # one full word, which stands for all
    launch(
        pack_mask,
        (batch * heads * row_tiles * col_tiles,),
        plan,
        TensorMask.tile_state(source.view(torch.uint8)),
        TensorOutput.tile_state(bits.view(torch.int16)) if bits.numel() else None,
        TensorOutput.tile_state(blocks),
        row_tiles,
        col_tiles,
        plan.rows,
        plan.cols,
    )
    return bits, blocks


def _allocate(mask: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, rows, cols = _unexpanded(mask).shape
    # Whole tiles of blocks, and rows that end on 16 bytes, load as vectors at any length. Size 1 means broadcast.
    words, blocks = (1, 1) if cols == 1 else (4 * cdiv(cols, 4 * WORD.value), 16 * cdiv(cols, _TILE_COLS))
    block_rows = 1 if rows == 1 else 4 * cdiv(rows, _TILE_ROWS)
    bits = mask.new_empty((batch, heads, rows, words), dtype=torch.int32)
    return bits, mask.new_empty((batch, heads, block_rows, blocks), dtype=torch.int8)


_pack_op = Operator("prepare_mask", pack, _allocate)


def _unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]


def widened(part: Tensor, rows: int, cols: int) -> Tensor:
    """Bits or blocks, with the rows and columns that they stand for if the mask broadcasts along them."""
    return part.expand(-1, -1, rows if part.shape[2] == 1 else -1, cols if part.shape[3] == 1 else -1)


@triton.jit
def unpack_hidden(bits: Value, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
    """A tile of a prepared mask, nonzero where it hides. Cells past its edges are unspecified."""
    count: tl.constexpr = (cols + WORD - 1) // WORD
    words = bits.load_tile(row, col // WORD, rows, count).values
    words = tl.reshape(tl.broadcast_to(words[:, :, None], (rows, count, cols // count)), (rows, cols))
    local = tl.arange(0, cols)[None, :]
    if cols < WORD:
        local += col % WORD
    return Tile.new(words & (1 << local % WORD))


@triton.jit(do_not_specialize=["row_tiles", "col_tiles"])
def pack_mask(
    mask: Value,
    half_words: Value,
    blocks: Value,
    row_tiles: Value,
    col_tiles: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
) -> None:
    view = TensorMask.new(mask)
    col = tl.program_id(0) % col_tiles * cols
    row = tl.program_id(0) // col_tiles % row_tiles * rows
    matrix = tl.program_id(0) // col_tiles // row_tiles
    index = (matrix // view.shape(1), matrix % view.shape(1))
    source = view.matrix(index)

    hidden = tl.reshape(load_hidden(source, row, col, rows, cols).values, (rows, cols // BLOCK, BLOCK))
    halves = tl.sum(hidden.to(tl.int32) << tl.arange(0, BLOCK)[None, None, :], 2)
    Tile.new(halves).write_results(TensorOutput.new(half_words).matrix(index), row, col // BLOCK)

    # Cells past the edges count as neither kept nor hidden.
    width = tl.minimum(tl.maximum(source.cols - col - BLOCK * tl.arange(0, cols // BLOCK), 0), BLOCK)
    real = tl.where((row + tl.arange(0, rows) < source.rows)[:, None], ((1 << width) - 1)[None, :], 0)
    flags = _any_in_block(~halves & real) * SOME_KEPT + _any_in_block(halves & real) * SOME_HIDDEN
    Tile.new(flags).write_results(TensorOutput.new(blocks).matrix(index), row // BLOCK, col // BLOCK)


@triton.jit
def _any_in_block(halves: Value) -> Value:
    return tl.minimum(tl.max(tl.reshape(halves, (halves.shape[0] // BLOCK, BLOCK, halves.shape[1])), 1), 1)
