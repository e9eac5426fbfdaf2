"""Check a Triton attention kernel of your own. Without a GPU it runs, unedited, in the checked interpreter.

    python examples/check_your_kernel.py

Then break it: drop `& in_range` from the line that hides keys, and run it again.
"""

import sys

import torch
import triton
import triton.language as tl

from rudnn_conformance import Supports, check_attention


@triton.jit
def _attention(q, k, v, out, queries, keys, scale, CAUSAL: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    tiles = tl.cdiv(queries, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    rows = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)[:, None]
    channels = tl.arange(0, D)[None, :]
    query = tl.load(q + (head * queries + rows) * D + channels, rows < queries, 0.0)

    peak = tl.full((TILE, 1), float("-inf"), tl.float32)
    total = tl.zeros((TILE, 1), tl.float32)
    result = tl.zeros((TILE, D), tl.float32)
    for start in range(0, keys, TILE):
        cols = start + tl.arange(0, TILE)
        offsets = (head * keys + cols[:, None]) * D + channels
        key = tl.load(k + offsets, cols[:, None] < keys, 0.0)
        value = tl.load(v + offsets, cols[:, None] < keys, 0.0)

        in_range = cols[None, :] < keys
        allowed = cols[None, :] <= (rows if CAUSAL else start + TILE)
        scores = tl.where(allowed & in_range, tl.dot(query, key.T) * scale, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(value.dtype), value, result * rescale)
        peak = new_peak
    tl.store(out + (head * queries + rows) * D + channels, result / total, rows < queries)


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False, scale: float | None = None
) -> torch.Tensor:
    batch, heads, queries, head_size = q.shape
    out = torch.empty_like(q)
    scale = head_size**-0.5 if scale is None else scale
    grid = (batch * heads * triton.cdiv(queries, 64),)
    _attention[grid](q, k, v, out, queries, k.shape[2], scale, CAUSAL=is_causal, D=head_size, TILE=64)
    return out


SUPPORTS = Supports(
    dtypes=[torch.float16, torch.bfloat16],
    head_sizes=[32, 64],
    features=["causal", "scale", "cross"],
    layouts=["contiguous"],
    gradients=False,
)

if __name__ == "__main__":
    report = check_attention(attention, supports=SUPPORTS)
    print(report)
    sys.exit(0 if report.passed else 1)
