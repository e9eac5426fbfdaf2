"""The one place where torch's masks, in which True keeps, become the components', in which True hides."""

import triton
import triton.language as tl

from rudnn.components import Tile
from rudnn.runtime import Value


@triton.jit
def load_hidden(mask: Value, row: Value, col: Value, rows: tl.constexpr, cols: tl.constexpr) -> Value:
    """A tile of a boolean mask. Cells past its edges are hidden."""
    return Tile.new(mask.load_tile(row, col, rows, cols).values == 0)
