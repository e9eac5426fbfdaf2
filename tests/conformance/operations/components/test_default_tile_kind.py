"""A tile made without a kind keeps float32's precision, and still gives half precision to the tensor cores."""

import pytest
import torch
import triton
import triton.language as tl

from rudnn.components import Tile
from rudnn.runtime import Plan, compile_only, launch
from rudnn_reference import components as models

pytestmark = pytest.mark.kernels


@triton.jit
def squared(matrix, out):
    cells = 64 * tl.arange(0, 64)[:, None] + tl.arange(0, 64)[None, :]
    tile, zeros = Tile.new(tl.load(matrix + cells)), Tile.zeros(64, 64, tl.float32)
    tl.store(out + cells, Tile.new(zeros.mma(tile, tile).values).mma(tile, tile).values)


def test_float32_is_not_rounded_to_tf32():
    matrix, out = (1 + 2**-11) * torch.eye(64), torch.empty(64, 64)
    launch(squared, (1,), Plan(64, 64), matrix, out)
    assert torch.equal(out, 2 * matrix * matrix)
    tile = models.Tile.new(matrix)
    assert models.Tile.zeros(64, 64, torch.float32).mma(tile, tile).values.rad.max() < 2**-16


def test_half_precision_uses_tensor_cores():
    with compile_only("sm_90") as builds:
        launch(squared, (1,), Plan(64, 64), torch.empty(64, 64, dtype=torch.bfloat16), torch.empty(64, 64))
    assert builds[0].resources.count("HGMMA")
