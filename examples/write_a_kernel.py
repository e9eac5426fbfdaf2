"""Write an attention kernel from rudnn's components, and check it. Without a GPU it runs in the checked interpreter.

    python examples/write_a_kernel.py

The components deal with strides, edges, odd head sizes, empty rows and 64-bit offsets, so the kernel is the algorithm.
"""

import sys

import torch
import triton
import triton.language as tl

from rudnn.components import (
    MaskConfig,
    MaskLayout,
    MaskTile,
    SoftmaxState,
    TensorKey,
    TensorOutput,
    TensorQuery,
    TensorValue,
    Tile,
)
from rudnn_conformance import Supports, check_attention

TILE = tl.constexpr(64)


@triton.jit
def attention_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, scale: tl.tensor, causal: tl.constexpr, width: tl.constexpr
) -> None:
    heads, row_tiles = TensorQuery.new(q).shape(1), tl.cdiv(TensorQuery.new(q).shape(2), TILE)
    matrix, row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * TILE
    head = (matrix // heads, matrix % heads)
    query, key, value = TensorQuery.new(q).matrix(head), TensorKey.new(k).matrix(head), TensorValue.new(v).matrix(head)

    queries = query.load_tile(row, 0, TILE, width)
    mask = MaskTile.new((query.rows, key.rows), MaskConfig(MaskLayout(TILE, TILE), causal))
    state = SoftmaxState.new(TILE)
    output = Tile.zeros(TILE, width, tl.float32)
    for start in range(0, key.rows, TILE):
        scores = Tile.zeros(TILE, TILE, tl.float32).mma(queries, key.load_tile(start, 0, TILE, width).transposed())
        weights, state, rescale = scores.softmax(mask.update((row, start)), state, scale, queries.values.dtype)
        output = output.scale_mul(rescale).mma(weights, value.load_tile(start, 0, TILE, width))
    output.scale_div(state.total).write_results(TensorOutput.new(out).matrix(head), row)


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False, scale: float | None = None
) -> torch.Tensor:
    batch, heads, queries, head_size = q.shape
    out = q.new_empty(q.shape)
    attention_kernel[(batch * heads * triton.cdiv(queries, TILE.value),)](
        TensorQuery.state(q),
        TensorKey.state(k),
        TensorValue.state(v),
        TensorOutput.state(out),
        head_size**-0.5 if scale is None else scale,
        causal=is_causal,
        width=max(16, triton.next_power_of_2(head_size)),
    )
    return out


if __name__ == "__main__":
    supports = Supports(
        dtypes=[torch.bfloat16], head_sizes=[24, 64], features=["causal", "scale", "cross"], gradients=False
    )
    report = check_attention(attention, precision="strict", supports=supports)
    print(report)
    sys.exit(0 if report.passed else 1)
