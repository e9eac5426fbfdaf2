"""The tile components that rudnn's kernels are written from, for use inside your own `@triton.jit` kernels."""

from rudnn.components.bias import BiasGlobalReader, BiasStage, StageMemoryConfig
from rudnn.components.layout import EveryPosition, MaskLayout
from rudnn.components.mask import LogicalTileMask, MaskConfig, MaskTile, MaterializedTileMask
from rudnn.components.softmax import RowWise, SoftmaxState
from rudnn.components.strided import StridedTile
from rudnn.components.tile import Tile, TileKind
from rudnn.components.views import TensorKey, TensorMask, TensorOutput, TensorQuery, TensorValue, TensorView

__all__ = [
    "BiasGlobalReader",
    "BiasStage",
    "EveryPosition",
    "LogicalTileMask",
    "MaskConfig",
    "MaskLayout",
    "MaskTile",
    "MaterializedTileMask",
    "RowWise",
    "SoftmaxState",
    "StageMemoryConfig",
    "StridedTile",
    "TensorKey",
    "TensorMask",
    "TensorOutput",
    "TensorQuery",
    "TensorValue",
    "TensorView",
    "Tile",
    "TileKind",
]
