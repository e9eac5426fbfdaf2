"""MaskTile and its two variants against their models."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st
from torch import Tensor

from rudnn import components
from rudnn.components import EveryPosition, MaskTile, StridedTile, Tile
from rudnn.runtime import Value
from rudnn_conformance._cases.supports import ALIGNMENTS
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.layout import INNERS, local_positions
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance.suite import Case, RunSettings, Stratum, Trial
from rudnn_conformance.suite.strategies import between
from rudnn_reference import components as models

_ANSWERS = ("should_mask of every position", "should_mask, transposed", "should_mask by lane")


@dataclass(frozen=True, kw_only=True)
class MaskCase(Case):
    tile: tuple[int, int] = (8, 8)
    inner: str | None = None
    size: tuple[int, int] = (1, 1)  # of the part of the matrix that the tiles cover
    bounded: bool = True
    corner: int = 0  # where that part starts, along both axes
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    align: str = "upper_left"
    rows_per_query: int = 1
    materialized: bool = False
    data_type: str = ""  # of the data, if not the case's type
    strided: Literal["", "row-major", "column-major"] = ""  # the data comes as such a StridedTile, not as a Tile

    def config(self, side: ModuleType) -> Any:
        layout = side.MaskLayout(*self.tile, self.inner)
        return side.MaskConfig(layout, self.causal, self.materialized, self.window, self.align, self.rows_per_query)


@triton.jit
def _report(mask: Value, step: Value, answers: Value, ranges: Value, local: Value, config: tl.constexpr) -> None:
    rows: tl.constexpr = config.layout.rows
    cols: tl.constexpr = config.layout.cols
    put(answers, 3 * step, mask.should_mask(EveryPosition.new(rows, cols)))
    put(answers, 3 * step + 1, mask.should_mask(EveryPosition.new(rows, cols, True)))
    lane, position = get(local, 0, rows, cols), (get(local, 1, rows, cols), get(local, 2, rows, cols))
    put(answers, 3 * step + 2, mask.should_mask(position, lane))
    if ranges is not None:
        logical = mask.logical if config.materialized else mask
        by_cols, by_rows = logical.visible_cols(), logical.visible_rows()
        for end in tl.static_range(4):
            tl.store(ranges + 8 * step + end, by_cols[end])
            tl.store(ranges + 8 * step + 4 + end, by_rows[end])


@triton.jit
def _data(data: Value, number: Value, layout: tl.constexpr, strided: tl.constexpr) -> Value:
    if strided == "":
        return Tile.new(get(data, number, layout.rows, layout.cols))
    else:
        cells: tl.constexpr = layout.rows * layout.cols
        by_column: tl.constexpr = strided == "column-major"
        stride: tl.constexpr = layout.rows if by_column else layout.cols
        return StridedTile.new(data, (number + 1) * cells, number * cells, stride, 1, by_column)


@triton.jit
def _probe(
    answers: Value,
    ranges: Value,
    single: Value,
    local: Value,
    origins: Value,
    data: Value,
    count: Value,
    rows: Value,
    cols: Value,
    config: tl.constexpr,
    strided: tl.constexpr,
) -> None:
    mask = MaskTile.new(None if rows is None else (rows, cols), config)
    _report(mask, 0, answers, ranges, local, config)
    for step in range(count):
        tile = _data(data, step, config.layout, strided)
        mask = mask.update((tl.load(origins + 2 * step), tl.load(origins + 2 * step + 1)), tile)
        _report(mask, step + 1, answers, ranges, local, config)
    mask = mask.update((tl.load(origins), tl.load(origins + 1)))
    _report(mask, count + 1, answers, ranges, local, config)
    if config.materialized:
        mask = mask.update_tile(_data(data, count, config.layout, strided))
    _report(mask, count + 2, answers, ranges, local, config)
    cells: tl.constexpr = config.layout.rows * config.layout.cols
    for cell in tl.static_range(0, cells, cells // 4 + 1):
        position = (tl.load(local + cells + cell), tl.load(local + 2 * cells + cell))
        tl.store(single + cell // (cells // 4 + 1), mask.should_mask(position, tl.load(local + cell)))
    tl.store(single + 4, mask.should_mask((0, 1)))


def _modelled_data(case: MaskCase, block: Tensor) -> Any:
    if not case.strided:
        return models.Tile.new(block)
    by_column = case.strided == "column-major"
    return models.StridedTile.new(block, block.numel(), 0, case.tile[0 if by_column else 1], 1, by_column)


def _modelled(case: MaskCase, bounds: Any, origins: list[tuple[int, int]], data: Tensor) -> list[Any]:
    """The mask at each step at which the probe reports."""
    masks = [models.MaskTile.new(bounds, case.config(models))]
    for origin, tile in zip(origins, data, strict=False):
        masks.append(masks[-1].update(origin, _modelled_data(case, tile)))
    masks.append(masks[-1].update(origins[0]))
    masks.append(masks[-1].update_tile(_modelled_data(case, data[-1])) if case.materialized else masks[-1])
    return masks


def check(case: MaskCase, trial: Trial) -> None:
    (rows, cols), (high, wide), group = case.size, case.tile, case.rows_per_query
    bounds = (case.corner + rows, case.corner + cols) if case.bounded else None
    # Up to and including the tiles that start at the edge, where nothing is left.
    starts = itertools.product(range(0, rows * group + 1, high), range(0, cols + 1, wide))
    origins = [(case.corner * group + row, case.corner + col) for row, col in starts]
    data_type = getattr(torch, case.data_type or case.dtype)
    data = probes.awkward(trial.values, "data", (len(origins) + 1, high, wide), data_type)
    masks = _modelled(case, bounds, origins, data)
    lane, row, col = local = local_positions(case.config(models).layout)

    answers = probes.output(trial, "answers", (len(masks), 3, high * wide), torch.int8)
    ranges = probes.output(trial, "ranges", (len(masks), 2, 2, 2), torch.int32) if bounds else None
    single = probes.output(trial, "single", (5,), torch.int8)
    inputs = {"local": local, "origins": torch.tensor(origins).int(), "data": data}
    given = [trial.place(name, values) for name, values in inputs.items()]
    with trial.running():
        config = case.config(components)
    counts = (len(origins), *(bounds or (None, None)))
    probes.run(trial, _probe, answers, ranges, single, *given, *counts, config, case.strided)

    questions = [(models.EveryPosition.new(high, wide, turn), 0) for turn in (False, True)] + [((row, col), lane)]
    for number, (name, question) in enumerate(zip(_ANSWERS, questions, strict=True)):
        expected = torch.stack([mask.should_mask(*question) for mask in masks])
        trial.exact(name, answers[:, number].reshape(expected.shape), expected)
    trial.exact("should_mask of a constant position", single[4], masks[-1].should_mask((0, 1)))
    by_lane = masks[-1].should_mask((row, col), lane)
    trial.exact("should_mask of one position", single[:4], by_lane[:: high * wide // 4 + 1])
    if bounds and ranges is not None:
        logicals = [mask.logical if case.materialized else mask for mask in masks]
        spans = torch.tensor([[mask.visible_cols(), mask.visible_rows()] for mask in logicals]).reshape(ranges.shape)
        sizes = torch.tensor(bounds[::-1], device=trial.device)[:, None, None]
        trial.require(bool(((ranges >= 0) & (ranges <= sizes)).all()), "a visible range", "ends outside the matrix")
        ranges = ranges * (ranges[..., :1] < ranges[..., 1:])  # all empty spans are the same
        trial.exact("visible_cols", ranges[:, 0], spans[:, 0])
        trial.exact("visible_rows", ranges[:, 1], spans[:, 1])


def strata(settings: RunSettings) -> Iterator[Stratum]:
    side, reach = between(1, 20), st.one_of(st.none(), between(0, 9))
    tiles, aligns = st.sampled_from([(8, 8), (16, 8), (8, 16)]), st.sampled_from(ALIGNMENTS)
    shapes = {"tile": tiles, "inner": st.sampled_from(INNERS), "size": st.tuples(side, side)}
    rules = {"causal": st.booleans(), "window": st.tuples(reach, reach), "align": aligns}
    cases = probes.cases_of(MaskCase, settings, **shapes, **rules, materialized=st.booleans())
    # Sizes that differ and end inside a tile, with edges and diagonals that run through several.
    sizes = {"tall": (between(17, 22), between(10, 15)), "wide": (between(10, 15), between(17, 22))}
    limits: dict[str, dict[str, Any]] = {
        "bounds alone": {"causal": False, "window": (None, None)},
        "causal": {"causal": True, "window": (None, None)},
        "window": {"causal": False, "window": st.tuples(between(1, 4), between(5, 8))},
        "causal and window": {"causal": True, "window": st.tuples(between(1, 9), between(1, 4))},
    }
    roomy = st.tuples(*sizes["wide"])
    yield Stratum("any", cases(), 4)
    for (name, pinned), (shape, size) in itertools.product(limits.items(), sizes.items()):
        for align in ALIGNMENTS[: 1 if name == "bounds alone" else 2]:
            logical = cases(**pinned, size=st.tuples(*size), align=align, materialized=False)
            yield Stratum(f"{name}, {shape}, {align}", logical)
    for window in ((0, 0), (None, 2), (3, None), (2**30 - 1, 2**31)):
        yield Stratum(f"window {window}", cases(window=window, causal=False, size=roomy, materialized=False))
    for inner in INNERS:
        # The block's row offset must reach the causal part too.
        both = cases(**limits["causal"], materialized=True, inner=inner, size=roomy)
        yield Stratum(f"causal and data, {inner or 'unit'} layout", both)
    for data_type in (*settings.supports.dtypes, "bool", "int8", "int32"):
        pinned = {"dtype": data_type} if "float" in data_type else {"data_type": data_type}
        yield Stratum(f"data of {data_type}", cases(**limits["bounds alone"], **pinned, materialized=True, size=(8, 9)))
    yield Stratum("no bounds", cases(bounded=False, align="upper_left"), 2)
    yield Stratum("no rows or columns", cases(size=st.sampled_from([(0, 3), (3, 0)])), 2)
    far = cases(**limits["causal and window"], corner=between(66_000, 67_000), size=(9, 7))
    yield Stratum("far from the corner", far)
    for align in ALIGNMENTS:
        grouped = cases(**limits["causal and window"], align=align, rows_per_query=between(2, 5), size=(6, 13))
        yield Stratum(f"several rows a query, {align}", grouped)
    for order, tile in (("row-major", (16, 8)), ("column-major", (8, 16))):
        strided = cases(**limits["bounds alone"], materialized=True, strided=order, tile=tile, size=roomy)
        yield Stratum(f"data in a {order} StridedTile", strided)


SUITE = Suite("mask", MaskCase, strata, check)
