"""Evaluate attention of any size in bounded memory, by halving it until a block's scores fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from rudnn_reference._ball import Ball
from rudnn_reference._ops.attention_block import Block, attend
from rudnn_reference._precision import Precision

# Some fifty float64 tensors of a block's size are alive at once.
CELLS = {"cpu": 2**18, "cuda": 2**22}
_PER_KEY = ("k", "v", "dk", "dv", "dsinks")  # these have no query axis


def attend_in_chunks(block: Block, precision: Precision, query_count: int) -> dict[str, Ball]:
    """As `attend`."""
    *leading, rows, depth = block.q.shape
    heads, keys = block.q.shape[:-2].numel(), block.k.shape[-2]
    axis = next((axis for axis, size in enumerate(leading) if size > 1), len(leading))
    by_rows = axis == len(leading)
    cells = heads * keys * (rows if by_rows else max(rows, depth))
    if cells <= CELLS.get(block.q.device.type, CELLS["cpu"]) or block.q.shape[axis] == 1:
        return attend(block, precision, query_count)

    middle = block.q.shape[axis] // 2
    first, second = (
        attend_in_chunks(select(block, axis, half), precision, query_count)
        for half in (slice(middle), slice(middle, None))
    )
    shared = set(_PER_KEY if by_rows else ())
    if block.bias is not None and block.bias.shape[axis] == 1:
        shared.add("dbias")
    return {
        name: ball + second[name] if name in shared else Ball.cat([ball, second[name]], axis)
        for name, ball in first.items()
    }


def select(block: Block, axis: int, index: slice | Tensor) -> Block:
    """A part of a block along a leading axis or the query axis."""
    whole = _PER_KEY if axis == block.q.ndim - 2 else ()
    parts: dict[str, Any] = {
        name: value[(slice(None),) * axis + (index,)]
        for name, value in vars(block).items()
        if isinstance(value, Tensor) and name not in whole and value.shape[axis] > 1
    }
    return replace(block, **parts)
