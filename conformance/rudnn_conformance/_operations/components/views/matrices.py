"""Tiles of a view's matrices: dense, packed, cut by columns, grouped and paged; by pointers and by descriptor."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st
from torch import Tensor

from rudnn.components import RowWise, TensorView, Tile
from rudnn.runtime import Value
from rudnn_conformance._cases.strategies import between, layouts_of_kind
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import get, put
from rudnn_conformance._operations.components.views.case import ROLES, ViewCase
from rudnn_conformance._operations.components.views.vectors import view_as
from rudnn_conformance.suite import Layout, RunSettings, Stratum, Trial
from rudnn_reference import components as models

STORAGES = ("dense", "packed", "columns", "grouped", "paged")
_GROUP, _PAGE_SIZE = tl.constexpr(5), tl.constexpr(8)


@triton.jit
def _matrix(
    view: Value, table: Value, batch: Value, head: Value, first: Value, count: Value, storage: tl.constexpr
) -> Value:
    if storage == "paged":
        return view.paged(head, TensorView.new(table).matrix().cut_rows(1, 1), count, _PAGE_SIZE)
    elif storage == "packed":
        wider = view.matrix((batch, head)).cut_rows(first % 2, count + first // 2 * 2)  # two cuts have to add up
        return wider.cut_rows(first // 2 * 2, count)
    elif storage == "columns":
        return view.matrix((batch, head)).cut_cols(first % 2).cut_cols(first // 2 * 2, count)
    elif storage == "grouped":
        return view.grouped(view.matrix((batch, head)), _GROUP)
    else:
        return view.grouped(view.matrix((batch, head)), 1)


@triton.jit
def _loading(
    tiles: Value,
    columns: Value,
    state: Value,
    tensor_map: Value,
    table: Value,
    place: Value,
    across: Value,
    role: tl.constexpr,
    storage: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
) -> None:
    matrix = _matrix(view_as(role, state, tensor_map), table, place[0], place[1], place[2], place[3], storage)
    number = tl.program_id(0)
    row, col = number // across * rows, number % across * cols
    put(tiles, 2 * number, matrix.load_tile(row, col, rows, cols).values)
    put(columns, 2 * number, matrix.load_rowwise(row, matrix.cols - 1, rows).values)
    if row + rows <= matrix.rows:
        put(tiles, 2 * number + 1, matrix.load_tile(row, col, rows, cols, True).values)
        put(columns, 2 * number + 1, matrix.load_rowwise(row, matrix.cols - 1, rows, True).values)


@triton.jit
def _storing(
    tiles: Value,
    state: Value,
    tensor_map: Value,
    table: Value,
    place: Value,
    across: Value,
    role: tl.constexpr,
    storage: tl.constexpr,
    rows: tl.constexpr,
    cols: tl.constexpr,
    rowwise: tl.constexpr,
) -> None:
    matrix = _matrix(view_as(role, state, tensor_map), table, place[0], place[1], place[2], place[3], storage)
    number = tl.program_id(0)
    row, col = number // across * rows, number % across * cols
    if not rowwise:
        matrix.store_tile(row, col, Tile.new(get(tiles, number, rows, cols)))
    elif col == 0:
        matrix.store_rowwise(row, matrix.cols - 1, RowWise(tl.load(tiles + number * rows + tl.arange(0, rows))))


def _modelled(view: Any, table: Tensor | None, place: tuple[int, ...], storage: str) -> Any:
    batch, head, first, count = place
    if storage == "paged":
        return view.paged(head, models.TensorView.new(table).matrix().cut_rows(1, 1), count, _PAGE_SIZE.value)
    matrix = view.matrix((batch, head))
    if storage in ("packed", "columns"):
        return matrix.cut_rows(first, count) if storage == "packed" else matrix.cut_cols(first, count)
    return view.grouped(matrix, _GROUP.value if storage == "grouped" else 1)


def _choose(case: ViewCase, trial: Trial) -> tuple[Tensor | None, tuple[int, int, int, int]]:
    """The page table, and (batch, head, first, count). No index is 0 where another will do, and cuts end early."""
    batches, heads, rows, cols = case.shape
    head = max(heads - (_GROUP.value if case.storage == "grouped" else 1), 0)
    if case.storage != "paged":
        size = cols if case.storage == "columns" else rows
        first = min(3, size - 1) if case.layout.huge is None else size - 1
        return None, (batches - 1, head, first, max(size - first - 2, 1))
    # Every page once, so that stores do not race; but the first and last by numbers that have to be clamped.
    pages = trial.values.uniform("pages", (2, batches)).argsort()
    pages = pages.where(pages != 0, -2).where(pages != batches - 1, 2**31 - 1)
    layout = Layout(huge=1) if case.layout.huge == 1 else Layout(step=2)
    return trial.place("table", pages.int(), layout), (0, head, 0, batches * _PAGE_SIZE.value - 1)


def check(case: ViewCase, trial: Trial) -> None:
    tensor, (table, place), (rows, cols) = case.tensor(trial, "tensor"), _choose(case, trial), case.tile
    model = _modelled(getattr(models, case.role).new(tensor), table, place, case.storage)
    across = math.ceil(model.cols / cols)
    # The last row of tiles is partial, or else wholly outside.
    origins = list(itertools.product(range(0, model.rows + 1, rows), range(0, model.cols, cols)))

    def arguments(viewed: Tensor) -> tuple[Any, ...]:
        with trial.running():
            make_state = TensorView.tile_state if case.tiles_only else TensorView.state
            state = make_state(viewed, fixed_width=case.fixed_width)
            tensor_map = TensorView.tensor_map(viewed, rows, cols) if case.descriptor else None
            return state, tensor_map, TensorView.state(table), place, across, case.role, case.storage, rows, cols

    tiles = probes.output(trial, "tiles", (len(origins), 2, rows, cols))
    columns = probes.output(trial, "columns", (len(origins), 2, rows))
    probes.run(trial, _loading, tiles, columns, *arguments(tensor), programs=len(origins))
    inside = torch.tensor([row + rows <= model.rows for row, _ in origins])
    for name, got, expected in (
        ("load_tile", tiles, [model.load_tile(row, col, rows, cols) for row, col in origins]),
        ("load_rowwise", columns, [model.load_rowwise(row, model.cols - 1, rows) for row, _ in origins]),
    ):
        values = torch.stack([each.values.mid for each in expected])
        trial.exact(name, got[:, 0], values)
        trial.exact(f"{name}, promised to be inside", got[:, 1].cpu()[inside], values[inside])

    if case.layout.repeated is not None or (case.layout.huge is not None and case.role != "TensorOutput"):
        return
    stored = trial.place("stored", trial.values.normal("stored", (len(origins), rows, cols)), dtype=torch.float32)
    target = case.tensor(trial, "target", writable=True)
    model = _modelled(models.TensorOutput.new(target.cpu().clone()), table, place, case.storage)
    for rowwise, name in enumerate(("store_tile", "store_rowwise")):
        if case.role != "TensorOutput":
            probes.refuses(trial, name, _storing, stored, *arguments(target), rowwise, saying="only a TensorOutput")
            continue
        probes.run(trial, _storing, stored, *arguments(target), rowwise, programs=len(origins))
        for number, (row, col) in enumerate(origins):
            if not rowwise:
                model.store_tile(row, col, models.Tile.new(stored[number]))
            elif col == 0:
                model.store_rowwise(row, model.cols - 1, models.RowWise(stored.reshape(-1, rows)[number]))
        trial.exact(f"the tensor after {name}", target, model.tensor)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    tiles, flag = st.sampled_from([(8, 16), (16, 16), (8, 32)]), st.booleans()
    cases = probes.cases_of(ViewCase, settings, probe="matrices", role="TensorOutput", fixed_width=flag, tile=tiles)

    def shapes(storage: str, cols: st.SearchStrategy[int]) -> st.SearchStrategy[tuple[int, ...]]:
        rows = {"paged": st.just(_PAGE_SIZE.value), "grouped": between(3, 5)}.get(storage, between(22, 23))
        return st.tuples(st.just(4 if storage == "paged" else 2), st.just(_GROUP.value + 1), rows, cols)

    aligned, ragged = st.sampled_from((24, 40)), between(17, 31)
    for storage in STORAGES:
        yield Stratum(f"{storage} tiles", cases(storage=storage, shape=shapes(storage, ragged)))
        described = cases(storage=storage, shape=shapes(storage, aligned), descriptor=True)
        yield Stratum(f"{storage} tiles, with a descriptor", described)
        for kind in ("transposed", "sliced", "strided"):
            pinned = {"storage": storage, "shape": shapes(storage, aligned), "descriptor": flag}
            yield Stratum(f"{storage} tiles of a {kind} tensor", cases(**pinned, layout=layouts_of_kind(4, kind)))
    for axis in range(4):
        repeated = cases(shape=shapes("dense", aligned), layout=Layout(repeated=axis), descriptor=True)
        yield Stratum(f"tiles with stride 0 along {axis}", repeated)
    yield Stratum("tiles of one row, with a descriptor", cases(shape=(1, 2, 1, 24), descriptor=True))
    misaligned = cases(shape=(1, 1, 9, 16), layout=layouts_of_kind(4, "misaligned"), descriptor=True)
    yield Stratum("tiles of a misaligned tensor", misaligned)
    for role in ROLES[:-1]:
        data_type = "bool" if role == "TensorMask" else ""
        yield Stratum(f"tiles of a {role}", cases(role=role, data_type=data_type, shape=(2, 2, 8, 16)))
    # The axes that each kind of storage multiplies by a stride itself. Five indices keep that stride within 32 bits.
    own_axes = {"dense": (0, 1, 2, 3), "packed": (2,), "columns": (3,), "grouped": (1, 2), "paged": (0, 1, 2)}
    for storage, axes in own_axes.items():
        shape = (5, 5, _PAGE_SIZE.value if storage == "paged" else 5, 5)
        for axis in axes:
            pinned = {"storage": storage, "shape": shape, "layout": Layout(huge=axis), "tile": (8, 8)}
            far = cases(**pinned, dtype="float16", role="TensorQuery")
            yield Stratum(f"{storage} tiles past 2**31 along {axis}", far, huge=True)
    late = cases(shape=(1, 1, 5, 5), layout=Layout(huge=2), tile=(4, 8), dtype="float16", role="TensorQuery")
    yield Stratum("a tile that starts past 2**31", late, huge=True)
    yield Stratum("tiles of a TensorView", cases(role="TensorView", shape=(2, 2, 8, 16)))
    for storage in ("dense", "paged"):
        lean = cases(storage=storage, shape=shapes(storage, ragged), tiles_only=True)
        yield Stratum(f"{storage} tiles without the buffer's length", lean)
