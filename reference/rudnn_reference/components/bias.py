"""Starting a product's accumulator from a bias that runs along n."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from rudnn_reference.components._matrix import MatrixView
from rudnn_reference.components.tile import Tile


@dataclass(frozen=True)
class StageMemoryConfig:
    width: int
    dtype: torch.dtype  # may differ from the bias's


@dataclass(frozen=True)
class BiasStage:
    """One row with row stride 0: every row of a tile loaded from it is that row."""

    row: Tile

    def load_tile(self, row: int, col: int, rows: int, cols: int) -> Tile:
        if (col, cols) != (0, self.row.values.shape[1]):
            raise ValueError(f"a bias stage is loaded at its whole width, got {cols} columns from {col}")
        return replace(self.row, values=self.row.values[[0] * rows, :])


@dataclass(frozen=True)
class BiasGlobalReader:
    """The Some variant has a view; the None variant has none."""

    view: MatrixView | None
    config: StageMemoryConfig
    staged: BiasStage | None

    @staticmethod
    def new(view: MatrixView | None, config: StageMemoryConfig) -> BiasGlobalReader:
        """`view` is the bias as a matrix of one row, cut at the tile's n_offset. The stage starts as zeros."""
        empty = None if view is None else BiasStage(Tile.zeros(1, config.width, config.dtype))
        return BiasGlobalReader(view, config, empty)

    def load_stage(self) -> BiasGlobalReader:
        """stage[j] = bias[n_offset + j], cast, or 0 past N."""
        if self.view is None:
            return self
        return replace(self, staged=BiasStage(self.view.load_tile(0, 0, 1, self.config.width).to(self.config.dtype)))

    def stage(self) -> BiasStage | None:
        return self.staged
