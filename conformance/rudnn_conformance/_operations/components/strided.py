"""StridedTile against its model."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn.components import StridedTile, Tile
from rudnn.runtime import Value
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance.suite import Case, Layout, RunSettings, Stratum, Trial
from rudnn_conformance.suite.strategies import between
from rudnn_reference import components as models

_SIDE = tl.constexpr(16)  # of the table of vector indices


@dataclass(frozen=True, kw_only=True)
class StridedCase(Case):
    tile: tuple[int, int] = (8, 16)
    at: tuple[int, int] = (0, 0)
    vector_bytes: int = 16  # at least one scalar
    start: int = 0
    gap: int | None = 0  # vectors between the end of one row and the next; None for a stride of 0
    column_major: bool = False
    swizzle: int = 0
    missing: int = 0  # vectors by which the buffer ends before the tile does
    boolean: bool = False  # the buffer holds flags, a byte each
    far: bool = False  # the last row lies 2**31 scalars from the first


@triton.jit
def _probe(
    loaded: Value,
    indices: Value,
    source: Value,
    target: Value,
    stored: Value,
    length: Value,
    start: Value,
    stride: Value,
    row: Value,
    col: Value,
    rows: tl.constexpr,
    cols: tl.constexpr,
    vector_size: tl.constexpr,
    column_major: tl.constexpr,
    swizzle: tl.constexpr,
) -> None:
    window = StridedTile.new(source, length, start, stride, vector_size, column_major, swizzle)
    put(loaded, 0, window.load_tile(row, col, rows, cols).values)
    put(indices, 0, window.vector_index(tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :]))
    if target is not None:
        destination = StridedTile.new(target, length, start, stride, vector_size, column_major, swizzle)
        destination.store_tile(row, col, Tile.new(get(stored, 0, rows, cols)))


def check(case: StridedCase, trial: Trial) -> None:
    width = max(1, case.vector_bytes // (1 if case.boolean else case.torch_dtype.itemsize))
    ends = [first + size for first, size in zip(case.at, case.tile, strict=True)]
    majors, minors = ends[::-1] if case.column_major else ends
    vectors = math.ceil(minors / width)
    if case.far:
        source = trial.place("buffer", trial.values.normal("buffer", (majors, vectors * width)), Layout(huge=0))
        stride = source.stride(0) // width
        length = (majors - 1) * stride + vectors
    else:
        stride = 0 if case.gap is None else vectors + case.gap
        length = max(1, case.start + (majors - 1) * stride + vectors - case.missing)
        values = trial.values.normal("buffer", (length * width,))
        source = trial.place("buffer", values > 0 if case.boolean else values)
    storable = stride and not (case.far or case.boolean)  # rows that repeat would race to be stored
    target = probes.output(trial, "target", source.shape, source.dtype) if storable else None
    stored = trial.place("stored", trial.values.normal("stored", case.tile), dtype=torch.float32)
    loaded = probes.output(trial, "loaded", case.tile)
    indices = probes.output(trial, "indices", (_SIDE.value,) * 2, torch.int64)
    window, options = (length, case.start, stride), (width, case.column_major, case.swizzle)
    probes.run(trial, _probe, loaded, indices, source, target, stored, *window, *case.at, *case.tile, *options)

    model, side = models.StridedTile.new(source, *window, *options), torch.arange(_SIDE.value)
    trial.exact("vector_index", indices, model.vector_index(side[:, None], side))
    trial.exact("load_tile", loaded, model.load_tile(*case.at, *case.tile).values.mid)
    if target is not None:
        expected = torch.full(target.shape, math.nan, dtype=target.dtype)
        models.StridedTile.new(expected, *window, *options).store_tile(*case.at, models.Tile.new(stored))
        trial.exact("the buffer after store_tile", target, expected)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    swizzles, moved = (0, 32, 64, 128), st.tuples(between(1, 4), between(5, 9))
    tiles = {"tile": st.sampled_from([(8, 16), (16, 8), (16, 32), (1, 16)]), "at": st.one_of(st.just((0, 0)), moved)}
    vectors = {"vector_bytes": st.sampled_from((16, 8, 4, 2)), "start": between(0, 9), "gap": between(0, 3)}
    orders = {"column_major": st.booleans(), "swizzle": st.sampled_from(swizzles)}
    cases = probes.cases_of(StridedCase, settings, **tiles, **vectors, **orders)
    yield Stratum("any", cases(), 12)
    for swizzle, column_major, size in itertools.product(swizzles, (False, True), (16, 8)):
        name = f"swizzle {swizzle}, {'column' if column_major else 'row'}-major, {size}-byte vectors"
        pinned = {"swizzle": swizzle, "column_major": column_major, "vector_bytes": size}
        yield Stratum(name, cases(**pinned, tile=(16, 32), at=moved, start=between(1, 9)))
    yield Stratum("swizzled flags", cases(boolean=True, swizzle=st.sampled_from(swizzles[1:]), tile=(16, 32)))
    yield Stratum("stride 0", cases(gap=None), 3)
    yield Stratum("tile past the buffer's end", cases(missing=between(1, 9), swizzle=0, tile=(8, 16)), 3)
    yield Stratum("tile before the buffer's start", cases(start=between(-3, -1), at=(0, 0), swizzle=0, tile=(8, 16)))
    yield Stratum("offsets past 2**31", cases(far=True, start=0, swizzle=0, tile=(8, 16), vector_bytes=2), huge=True)


SUITE = Suite("strided", StridedCase, strata, check)
