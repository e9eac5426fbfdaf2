"""Tile's operations along rows."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn.components import RowWise, Tile
from rudnn.runtime import Value
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance._operations.components.tile.case import TileCase
from rudnn_conformance._operations.shared.softmax_rows import scores, visible
from rudnn_conformance.suite import RunSettings, Stratum, Trial, strategies
from rudnn_reference import components as models

_SCALE, _UNIT = -0.3, 0.7
_CONSTANT = tl.constexpr(0.7)  # which neither half-precision type holds


@triton.jit
def _probe(
    tiles: Value, rows: Value, data: Value, by_row: Value, scale: Value, unit: Value, m: tl.constexpr, n: tl.constexpr
) -> None:
    tile, hidden = Tile.new(get(data, 0, m, n)), Tile.new(get(data, 1, m, n))
    base = RowWise(tl.load(by_row + tl.arange(0, m)))
    factor = RowWise(tl.load(by_row + m + tl.arange(0, m)))
    divisor = RowWise(tl.load(by_row + 2 * m + tl.arange(0, m)))
    masked = tile.scale_and_mask(None, hidden)
    maximum = masked.row_max(base)
    put(rows, 0, maximum.values)
    put(rows, 1, tile.row_sum().values)
    put(tiles, 0, masked.values)
    put(tiles, 1, tile.scale_and_mask(scale, hidden).values)
    put(tiles, 2, tile.scale_and_mask(scale, None).values)
    put(tiles, 3, masked.exp_diff(maximum).values)
    put(tiles, 4, masked.exp_diff(maximum, unit).values)
    put(tiles, 5, tile.rowwise_scale(factor).values)
    put(tiles, 6, tile.scale_mul(factor).values)
    put(tiles, 7, tile.scale_div(divisor).values)
    put(tiles, 8, tile.mul(scale).values)
    put(tiles, 9, tile.mul(_CONSTANT).values)
    put(tiles, 10, tile.mul(Tile.new(get(data, 2, m, n))).values)


def check(case: TileCase, trial: Trial) -> None:
    shape, values, row = (case.m, case.n), trial.values, torch.arange(case.m)
    data = scores(case.regime, shape, case.torch_dtype, values)
    # Every other row is wholly hidden. A base may be −inf, or above or below its row's maximum.
    base = (data.amax(1) + values.normal("base", (case.m,)) * 2).where(row % 3 == 1, -math.inf)
    factor = values.normal("factor", (case.m,)).where(row % 5 != 4, 0)
    divisor = (10 ** (values.uniform("divisor", (case.m,)) * 4 - 1)).where(row % 4 != 2, 0).where(row % 4 != 3, -3)
    small = (row % 4 == 1) & (case.regime == "normal")  # no threshold may take a small sum for an empty row
    data, divisor = data * torch.where(small, 2**-10, 1)[:, None], divisor.where(~small, 3e-7)
    hides, by_cell = ~visible("whole rows", shape, values), values.uniform("by cell", shape) * 2 - 1
    data = trial.place("data", torch.stack([data, hides.double(), by_cell]))
    by_row = trial.place("by row", torch.stack([base, factor, divisor]), dtype=torch.float32)
    tiles, rows = probes.output(trial, "tiles", (11, *shape)), probes.output(trial, "rows", (2, case.m))
    probes.run(trial, _probe, tiles, rows, data, by_row, _SCALE, _UNIT, *shape)

    tile, hidden, cell_factors = map(models.Tile.new, data)
    bases, factors, divisors = map(models.RowWise, by_row)
    masked = tile.scale_and_mask(None, hidden)
    maximum = masked.row_max(bases)
    trial.exact("row_max", rows[0], maximum.values.mid)
    probes.hold(trial, {"row_sum": rows[1]}, {"row_sum": tile.row_sum().values})
    expected = {
        "scale_and_mask without a scale": masked,
        "scale_and_mask": tile.scale_and_mask(_SCALE, hidden),
        "scale_and_mask without a mask": tile.scale_and_mask(_SCALE, None),
        "exp_diff": masked.exp_diff(maximum),
        "exp_diff with a unit": masked.exp_diff(maximum, _UNIT),
        "rowwise_scale": tile.rowwise_scale(factors),
        "scale_mul": tile.scale_mul(factors),
        "scale_div": tile.scale_div(divisors),
        "mul": tile.mul(_SCALE),
        "mul by a constant": tile.mul(_CONSTANT.value),
        "mul by a tile": tile.mul(cell_factors),
    }
    for got, (name, result) in zip(tiles, expected.items(), strict=True):
        probes.hold(trial, {name: got}, {name: result.values})
        trial.exact(f"{name}, which gives {result.dtype}", got, got.to(result.dtype))


def strata(settings: RunSettings) -> Iterator[Stratum]:
    cases = partial(
        strategies.cases, TileCase, settings, m=st.sampled_from((16, 8, 32)), n=st.sampled_from((16, 4, 64))
    )
    for dtype, regime in itertools.product(settings.supports.dtypes, ("normal", "wide", "all negative", "offset")):
        yield Stratum(f"rows of {regime} {dtype}", cases(dtype=dtype, regime=regime))
    yield Stratum("rows of a square tile", cases(m=16, n=16))
    yield Stratum("rows below any sentinel", cases(dtype="float32", regime="below any sentinel"))
