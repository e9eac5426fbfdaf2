"""What an attention kernel knows at compile time, and which tile each of its programs takes."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rudnn._ops.attention.sequence import find_sequence
from rudnn.components import MaskConfig, TileKind
from rudnn.runtime import Constant, Value


@dataclass(frozen=True)
class Tiling(Constant):
    mask: MaskConfig
    head_size: int  # padded to a power of two, like the next
    value_size: int
    on_tensor_cores: bool
    folds_scale: bool  # the scale is the softmax's unit, instead of being multiplied into each score
    page_size: int | None
    tail_size: int = 0  # the channels of q and k past `head_size`, which get a product of their own
    values_in_keys: bool = False  # a tile of keys is also the tile of values
    float8: str | None = None  # the caches' format, if they hold bytes

    @property
    def kind(self) -> tl.constexpr:
        return TileKind.MMA if self.on_tensor_cores else TileKind.REGISTER

    @property
    def rows(self) -> int:
        return self.mask.layout.rows

    @property
    def cols(self) -> int:
        return self.mask.layout.cols

    @property
    def group(self) -> int:
        """The query heads in one tile."""
        return self.mask.rows_per_query

    @property
    def lacks_registers(self) -> bool:
        """Whether it has 64 rows of a wide latent head, which only just fit."""
        return self.values_in_keys and self.rows * self.value_size >= 64 * 512


@triton.jit
def locate_queries(lengths: Value, tiles: Value, heads: Value, band: Value, tiling: tl.constexpr) -> Value:
    """This program's (batch item or packed sequence, first head, tile of queries)."""
    batch, head, tile = query_tile(tl.program_id(0), tl.num_programs(0), tiles, heads // tiling.group, band)
    if lengths.query_starts is not None:
        tokens, sequences = lengths.queries >> 1, lengths.sequences >> 1
        batch, tile = find_sequence(lengths.query_starts, tokens, sequences, tile, tiling.rows, tiling.group)
    return batch, head * tiling.group, tile


@triton.jit
def locate_keys(lengths: Value, tiles: Value, key_heads: Value, band: Value, tiling: tl.constexpr) -> Value:
    """This program's (batch item or packed sequence, key head, tile of keys)."""
    batch, head, tile = _locate(tl.program_id(0), tl.num_programs(0), tiles, key_heads, band)
    if lengths.key_starts is not None:
        tokens, sequences = lengths.keys >> 1, lengths.sequences >> 1
        batch, tile = find_sequence(lengths.key_starts, tokens, sequences, tile, tiling.cols, 1)
    return batch, head, tile


@triton.jit
def query_tile(slot: Value, slots: Value, tiles: Value, heads: Value, band: Value) -> Value:
    batch, head, tile = _locate(slot, slots, tiles, heads, band)
    return batch, head, tiles - 1 - tile  # causal rows grow longer, and the longest should start first


@triton.jit
def _locate(slot: Value, slots: Value, tiles: Value, heads: Value, band: Value) -> Value:
    """The (batch, head, tile) at this place in the order of a launch's tiles.

    Heads go in bands whose operands fit the L2 cache, and a band goes tile by tile. So if the longest tiles come first,
    the last programs of the launch are short ones.
    """
    first = slot // tiles // band * band
    size = tl.minimum(band, slots // tiles - first)
    within = slot - first * tiles
    matrix = first + within % size
    return matrix // heads, matrix % heads, within // size
