"""Tile's copies, casts and fills, and its use as mask data. All of these are exact."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn.components import StridedTile, Tile
from rudnn.runtime import Value
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance._operations.components.tile.case import TileCase
from rudnn_conformance.suite import RunSettings, Stratum, Trial, strategies
from rudnn_reference import components as models

_FILL, _ROW, _COL = 0.3, tl.constexpr(1), tl.constexpr(3)


@triton.jit
def _probe(
    tiles: Value,
    results: Value,
    data: Value,
    fill: Value,
    ident: tl.constexpr,
    m: tl.constexpr,
    n: tl.constexpr,
    k: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
) -> None:
    dtype: tl.constexpr = results.dtype.element_ty
    source, window = Tile.new(get(data, 0, rows, cols)), StridedTile.new(data, rows * cols, 0, cols)
    zeros = Tile.zeros(rows, cols, dtype)
    filled = zeros.fill(fill)
    put(tiles, 0, zeros.values)
    put(tiles, 1, filled.values)
    put(tiles, 2, source.fill_zero().values)
    put(tiles, 3, source.to(dtype).values)
    put(tiles, 4, source.transposed().values)
    put(tiles, 5, filled.copy_from(source, ident, m, n, k).values)
    put(tiles, 6, filled.copy_from(window, ident, m, n, k).values)
    put(tiles, 7, filled.copy_from(None, ident, m, n, k).values)
    put(tiles, 8, filled.load_mask_from_strided_tile(window).values)
    put(tiles, 9, source.should_mask((rows - 1 - tl.arange(0, rows)[:, None], tl.arange(0, cols)[None, :] ^ 1)))
    source.write_results(StridedTile.new(results, 4 * rows * cols, 0, 2 * cols), _ROW, _COL)
    source.write_results(StridedTile.new(results, 6 * rows * cols, 4 * rows * cols, 2 * cols))


def check(case: TileCase, trial: Trial) -> None:
    sizes, dtype = (case.m, case.n, case.k), case.torch_dtype
    rows, cols = models.Tile.zeros(1, 1, dtype).copy_from(None, case.ident, *sizes).values.shape
    data = trial.place("data", probes.awkward(trial.values, "data", (rows, cols), getattr(torch, case.source_type)))
    tiles = probes.output(trial, "tiles", (10, rows * cols))
    results = probes.output(trial, "results", (3 * rows, 2 * cols), dtype)
    probes.run(trial, _probe, tiles, results, data, _FILL, case.ident, *sizes, rows, cols)

    source, window = models.Tile.new(data), models.StridedTile.new(data, rows * cols, 0, cols)
    zeros = models.Tile.zeros(rows, cols, dtype)
    filled, shuffled = zeros.fill(_FILL), (rows - 1 - torch.arange(rows)[:, None], torch.arange(cols) ^ 1)
    expected = {
        "zeros": zeros,
        "fill": filled,
        "fill_zero": source.fill_zero(),
        "to": source.to(dtype),
        "transposed": source.transposed(),
        "copy_from a tile": filled.copy_from(source, case.ident, *sizes),
        "copy_from a StridedTile": filled.copy_from(window, case.ident, *sizes),
        "copy_from nothing": filled.copy_from(None, case.ident, *sizes),
        "load_mask_from_strided_tile": filled.load_mask_from_strided_tile(window),
        "should_mask": models.Tile.new(source.should_mask(shuffled)),
    }
    for got, (name, tile) in zip(tiles, expected.items(), strict=True):
        trial.exact(name, got.reshape(tile.values.shape), tile.values.mid)
    written = torch.full(results.shape, math.nan, dtype=dtype)
    source.write_results(models.StridedTile.new(written, 4 * rows * cols, 0, 2 * cols), _ROW.value, _COL.value)
    source.write_results(models.StridedTile.new(written, 6 * rows * cols, 4 * rows * cols, 2 * cols))
    trial.exact("write_results", results, written)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    dtypes, idents = settings.supports.dtypes, ("acc", "lhs", "rhs", "out")
    # Three different sizes, so that an ident cannot pick the wrong one unseen.
    cases = partial(
        strategies.cases,
        TileCase,
        settings,
        probe="copies",
        m=8,
        n=32,
        ident=st.sampled_from(idents),
        source_type=st.sampled_from(dtypes),
    )
    for ident in idents:
        yield Stratum(f"copy of {ident}", cases(ident=ident))
    for source_type, dtype in itertools.product(dtypes, repeat=2):
        yield Stratum(f"copy from {source_type} to {dtype}", cases(source_type=source_type, dtype=dtype))
    yield Stratum("copy from integers", cases(source_type=st.sampled_from(("int8", "int32", "bool"))), 2)
