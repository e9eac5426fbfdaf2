"""Dense attention as a plain Triton kernel, with no components: the yardstick for the shipped kernel's inner loop.

It takes contiguous tensors whose length is a multiple of the tile, and has no masks, so it does nothing avoidable.
Its arithmetic is the shipped kernel's, which subtracts the maximum before scaling so that huge scores stay finite.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rudnn.runtime import Plan, launch


def flat_attention(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    batch, heads, length, size = q.shape
    out = torch.empty_like(q)
    keys, values = (
        TensorDescriptor.from_tensor(tensor.view(-1, size), [plan.cols, size]) if plan.descriptors else tensor
        for tensor in (k, v)
    )
    grid, factor = (length // plan.rows, batch * heads), math.log2(math.e) / math.sqrt(size)
    launch(_flat_kernel, grid, plan, q, keys, values, out, length, factor, plan.rows, plan.cols, size, plan.descriptors)
    return out


@triton.jit
def _flat_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    factor: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SIZE: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> None:
    first_key = tl.program_id(1) * length
    rows = first_key + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_offsets = rows[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    key_offsets = tl.arange(0, COLS)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    queries = tl.load(q + row_offsets)
    maximum = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, SIZE], tl.float32)
    for start in range(first_key, first_key + length, COLS):
        keys = k.load([start, 0]) if DESCRIPTORS else tl.load(k + start * SIZE + key_offsets)
        scores = tl.dot(queries, tl.trans(keys))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2((scores - new_maximum[:, None]) * factor)
        rescale = tl.exp2((maximum - new_maximum) * factor)
        total = tl.fma(total, rescale, tl.sum(weights, 1))
        values = v.load([start, 0]) if DESCRIPTORS else tl.load(v + start * SIZE + key_offsets)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None])
        maximum = new_maximum
    tl.store(out + row_offsets, (weighted / total[:, None]).to(queries.dtype))
