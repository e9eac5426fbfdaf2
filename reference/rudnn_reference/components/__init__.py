"""Exact models of the tile components, under the names and signatures that `rudnn.components` has.

They run on the host, on torch tensors. Arithmetic gives values with a derived bound; all else is exact.
"""

from rudnn_reference.components.bias import BiasGlobalReader, BiasStage, StageMemoryConfig
from rudnn_reference.components.layout import EveryPosition, MaskLayout
from rudnn_reference.components.mask import LogicalTileMask, MaskConfig, MaskTile, MaterializedTileMask
from rudnn_reference.components.softmax import RowWise, SoftmaxState
from rudnn_reference.components.strided import StridedTile
from rudnn_reference.components.tile import Tile, TileKind
from rudnn_reference.components.views import TensorKey, TensorMask, TensorOutput, TensorQuery, TensorValue, TensorView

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
