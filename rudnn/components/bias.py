"""Starting a product's accumulator from a bias that runs along n."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rudnn.components.tile import Tile
from rudnn.runtime import Component, Constant, Value


@dataclass(frozen=True)
class StageMemoryConfig(Constant):
    width: int
    dtype: Value  # a Triton type, which may differ from the bias's


class BiasStage(Component):
    """One row with row stride 0: every row of a tile loaded from it is that row."""

    row: Tile

    @triton.jit
    def load_tile(self, row: Value, col: tl.constexpr, rows: tl.constexpr, cols: tl.constexpr) -> Value:
        tl.static_assert(col == 0 and cols == self.row.values.shape[1], "a bias stage is loaded at its whole width")
        return Tile.new(tl.broadcast_to(self.row.values, (rows, cols)))


class BiasGlobalReader(Component):
    """The Some variant has a view; the None variant has none, and compiles to nothing."""

    view: Value
    config: StageMemoryConfig
    staged: BiasStage | None

    @staticmethod
    @triton.jit
    def new(view: Value, config: tl.constexpr) -> Value:
        """`view` is the bias as a matrix of one row, cut at the tile's n_offset; or None. The stage starts as zeros."""
        if view is None:
            return BiasGlobalReader(None, config, None)
        else:
            return BiasGlobalReader(view, config, BiasStage(Tile.zeros(1, config.width, config.dtype)))

    @triton.jit
    def load_stage(self) -> Value:
        if self.view is None:
            return self
        else:
            row = self.view.load_tile(0, 0, 1, self.config.width)
            return self.replace(staged=BiasStage(row.to(self.config.dtype)))

    def stage(self) -> BiasStage | None:
        return self.staged
