"""MaskLayout against its model."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st
from torch import Tensor

from rudnn import components
from rudnn.runtime import Value
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components import probes
from rudnn_conformance.suite import Case, RunSettings, Stratum, Trial
from rudnn_reference import components as models

INNERS = (None, "contiguous", "split_rows")
_SIDES = range(17)


@dataclass(frozen=True, kw_only=True)
class LayoutCase(Case):
    size: tuple[int, int] = (8, 8)
    inner: str | None = None
    plane: int = 32


@triton.jit
def _probe(out: Value, local: Value, count: Value, layout: tl.constexpr, block: tl.constexpr) -> None:
    cell = tl.arange(0, block)
    exists = cell < count
    position = (tl.load(local + count + cell, exists, 0), tl.load(local + 2 * count + cell, exists, 0))
    row, col = layout.absolute_pos(position, tl.load(local + cell, exists, 0))
    tl.store(out + cell, row, exists)
    tl.store(out + count + cell, col, exists)


def local_positions(layout: models.MaskLayout) -> Tensor:
    """Every (lane, row, col) that the layout has, as three rows."""
    lanes = 1 if layout.inner is None else layout.plane
    return torch.cartesian_prod(*map(torch.arange, (lanes, layout.lane_rows, layout.lane_cols))).T.contiguous().int()


def is_valid(kind: type, size: tuple[int, ...], inner: str | None, plane: int) -> bool:
    return probes.error_of(lambda: kind(*size, inner, plane), ValueError) is None


def check(case: LayoutCase, trial: Trial) -> None:
    def accepted(kind: type) -> Tensor:
        table = [[is_valid(kind, (rows, cols), case.inner, case.plane) for cols in _SIDES] for rows in _SIDES]
        return torch.tensor(table)

    with trial.running():
        got, layout = accepted(components.MaskLayout), components.MaskLayout(*case.size, case.inner, case.plane)
    trial.exact("whether [rows, cols] is accepted", got, accepted(models.MaskLayout))

    model = models.MaskLayout(*case.size, case.inner, case.plane)
    held = torch.tensor([[side.lane_rows, side.lane_cols] for side in (layout, model)])
    trial.exact("a lane's rows and columns", held[0], held[1])
    lane, row, col = local = local_positions(model)
    count, out = len(lane), probes.output(trial, "positions", (2, len(lane)), torch.int32)
    probes.run(trial, _probe, out, trial.place("local", local), count, layout, triton.next_power_of_2(count))
    trial.exact("absolute_pos", out, torch.stack(model.absolute_pos((row, col), lane)))
    cells = (out[0] * model.cols + out[1]).sort().values
    trial.exact("the cells covered", cells, torch.arange(model.rows * model.cols), check="law")


def strata(settings: RunSettings) -> Iterator[Stratum]:
    cases = probes.cases_of(LayoutCase, settings, seed=0, dtype="float32")
    sizes = sorted(itertools.product((1, 2, 3, 4, 6, 8, 12, 16, 32, 64), repeat=2), key=lambda size: size[0] * size[1])
    yield Stratum("unit", cases(size=st.sampled_from(sizes)), 2)
    for inner, plane in itertools.product(INNERS[1:], (32, 64, 4, 6)):
        valid = [size for size in sizes if is_valid(models.MaskLayout, size, inner, plane)]
        yield Stratum(f"{inner}, {plane} lanes", cases(size=st.sampled_from(valid), inner=inner, plane=plane), 4)


SUITE = Suite("layout", LayoutCase, strata, check)
