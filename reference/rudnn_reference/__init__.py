"""Exact models of rudnn's operations and components, with derived error bounds.

An operation's model takes the arguments of the rudnn function of the same name, and `grad_out` for gradients.
It returns, by name, each result as float64 values (`mid`) with the most that rounding can move them in the strict
precision class (`rad`). Each is a `Ball`, and a model of your own gets its bound by being written in them.
"""

from rudnn_reference._ball import Ball
from rudnn_reference._ops.attention import attention, scaled_dot_product_attention
from rudnn_reference._ops.attention_ring import ring_attention
from rudnn_reference._ops.attention_storage import merge_attention, paged_attention, varlen_attention
from rudnn_reference._ops.conv2d import conv2d
from rudnn_reference._ops.linear import linear
from rudnn_reference._ops.softmax import softmax
from rudnn_reference._precision import Precision
from rudnn_reference.components import (
    BiasGlobalReader,
    BiasStage,
    EveryPosition,
    LogicalTileMask,
    MaskConfig,
    MaskLayout,
    MaskTile,
    MaterializedTileMask,
    RowWise,
    SoftmaxState,
    StageMemoryConfig,
    StridedTile,
    TensorKey,
    TensorMask,
    TensorOutput,
    TensorQuery,
    TensorValue,
    TensorView,
    Tile,
    TileKind,
)

__all__ = [
    "Ball",
    "BiasGlobalReader",
    "BiasStage",
    "EveryPosition",
    "LogicalTileMask",
    "MaskConfig",
    "MaskLayout",
    "MaskTile",
    "MaterializedTileMask",
    "Precision",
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
    "attention",
    "conv2d",
    "linear",
    "merge_attention",
    "paged_attention",
    "ring_attention",
    "scaled_dot_product_attention",
    "softmax",
    "varlen_attention",
]
