"""Tile against its model: row operations, products and copies, each through a probe of its own."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn.components import RowWise, StridedTile, Tile, TileKind
from rudnn.runtime import Value
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance._operations.shared.softmax_rows import scores, visible
from rudnn_conformance._operations.shared.stratum_specs import Fields
from rudnn_conformance.suite import Case, RunSettings, Stratum, Trial
from rudnn_reference import components as models

_SCALE, _UNIT = -0.3, 0.7
_CONSTANT = tl.constexpr(0.7)  # which neither half-precision type holds
_STEPS = tl.constexpr(2)
_FILL, _ROW, _COL = 0.3, tl.constexpr(1), tl.constexpr(3)


@dataclass(frozen=True, kw_only=True)
class TileCase(Case):
    """`dtype` is that of the tile, or for a product that of its operands."""

    probe: Literal["rows", "products", "copies"] = "rows"
    m: int = 16
    n: int = 16
    k: int = 16
    regime: str = "normal"
    kind: str = "MMA"  # a member of TileKind
    ident: str = "acc"
    source_type: str = "float32"  # of what is copied


@triton.jit
def _probe_rows(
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


def _check_rows(case: TileCase, trial: Trial) -> None:
    """The operations along rows."""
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
    probes.run(trial, _probe_rows, tiles, rows, data, by_row, _SCALE, _UNIT, *shape)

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


def _strata_of_rows(settings: RunSettings) -> Iterator[Stratum]:
    cases = probes.cases_of(TileCase, settings, m=st.sampled_from((16, 8, 32)), n=st.sampled_from((16, 4, 64)))
    for dtype, regime in itertools.product(settings.supports.dtypes, ("normal", "wide", "all negative", "offset")):
        yield Stratum(f"rows of {regime} {dtype}", cases(dtype=dtype, regime=regime))
    yield Stratum("rows of a square tile", cases(m=16, n=16))
    yield Stratum("rows below any sentinel", cases(dtype="float32", regime="below any sentinel"))


@triton.jit
def _probe_products(
    out: Value, start: Value, a: Value, b: Value, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, kind: tl.constexpr
) -> None:
    # The kind has to survive the operations that a kernel uses to make its accumulator.
    total = Tile.zeros(m, n, tl.float32, kind).fill_zero().copy_from(Tile.new(get(start, 0, m, n)), "acc", m, n, k)
    for step in range(_STEPS):
        total = total.mma(Tile.new(get(a, step, m, k)), Tile.new(get(b, step, k, n)))
    put(out, 0, total.values)
    first = Tile.new(get(start, 0, m, n), kind).mma(Tile.new(get(a, 0, m, k)), Tile.new(get(b, 0, k, n)))
    put(out, 1, first.values)


def _check_products(case: TileCase, trial: Trial) -> None:
    """`Tile.mma`, in each kind of tile."""
    m, n, k, whole = case.m, case.n, case.k, case.regime == "integers"

    def operand(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # These integers are exact in every type, but their products and sums only in float32.
        values = trial.values.integers(name, shape, -255, 255) if whole else trial.values.normal(name, shape)
        return trial.place(name, values.double(), dtype=dtype)

    start, out = operand("start", (m, n), torch.float32), probes.output(trial, "out", (2, m, n))
    lhs = operand("lhs", (_STEPS.value, m, k), case.torch_dtype)
    rhs = operand("rhs", (_STEPS.value, k, n), case.torch_dtype)
    probes.run(trial, _probe_products, out, start, lhs, rhs, m, n, k, getattr(TileKind, case.kind).value)

    totals = [models.Tile.new(start, getattr(models.TileKind, case.kind))]
    for left, right in zip(lhs, rhs, strict=True):
        totals.append(totals[-1].mma(models.Tile.new(left), models.Tile.new(right)))
    got, balls = {"mma": out[1], "mma in a loop": out[0]}, {"mma": totals[1].values, "mma in a loop": totals[-1].values}
    if whole:
        for name, result in got.items():
            trial.exact(name, result, balls[name].mid)
    else:
        probes.hold(trial, got, balls)


def _strata_of_products(settings: RunSettings) -> Iterator[Stratum]:
    side = st.sampled_from((16, 32, 64))
    cases = probes.cases_of(TileCase, settings, probe="products", m=side, n=side, k=side)
    shapes: dict[str, Fields] = {"PLANE_VEC": {"m": 1}, "INTERLEAVED": {"k": st.sampled_from((32, 64))}}
    kinds = ("MMA", "REGISTER", "PLANE_VEC", "INTERLEAVED", "AUTO")
    for kind, dtype, regime in itertools.product(kinds, settings.supports.dtypes, ("normal", "integers")):
        shape = shapes.get(kind, {})
        yield Stratum(f"{kind} product of {regime} {dtype}", cases(**shape, kind=kind, dtype=dtype, regime=regime))


@triton.jit
def _probe_copies(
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


def _check_copies(case: TileCase, trial: Trial) -> None:
    """Tile's copies, casts and fills, and its use as mask data. All of these are exact."""
    sizes, dtype = (case.m, case.n, case.k), case.torch_dtype
    rows, cols = models.Tile.zeros(1, 1, dtype).copy_from(None, case.ident, *sizes).values.shape
    data = trial.place("data", probes.awkward(trial.values, "data", (rows, cols), getattr(torch, case.source_type)))
    tiles = probes.output(trial, "tiles", (10, rows * cols))
    results = probes.output(trial, "results", (3 * rows, 2 * cols), dtype)
    probes.run(trial, _probe_copies, tiles, results, data, _FILL, case.ident, *sizes, rows, cols)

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


def _strata_of_copies(settings: RunSettings) -> Iterator[Stratum]:
    dtypes, idents = settings.supports.dtypes, ("acc", "lhs", "rhs", "out")
    any_source = {"ident": st.sampled_from(idents), "source_type": st.sampled_from(dtypes)}
    # Three different sizes, so that an ident cannot pick the wrong one unseen.
    cases = probes.cases_of(TileCase, settings, probe="copies", m=8, n=32, **any_source)
    for ident in idents:
        yield Stratum(f"copy of {ident}", cases(ident=ident))
    for source_type, dtype in itertools.product(dtypes, repeat=2):
        yield Stratum(f"copy from {source_type} to {dtype}", cases(source_type=source_type, dtype=dtype))
    yield Stratum("copy from integers", cases(source_type=st.sampled_from(("int8", "int32", "bool"))), 2)


def check(case: TileCase, trial: Trial) -> None:
    {"rows": _check_rows, "products": _check_products, "copies": _check_copies}[case.probe](case, trial)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    return itertools.chain(_strata_of_rows(settings), _strata_of_products(settings), _strata_of_copies(settings))


SUITE = Suite("tile", TileCase, strata, check)
