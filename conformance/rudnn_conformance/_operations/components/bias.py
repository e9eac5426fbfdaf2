"""BiasGlobalReader against its model."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn.components import BiasGlobalReader, StageMemoryConfig, TensorView, Tile
from rudnn.runtime import Value
from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.strategies import between, layouts_of_kind, lengths
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import put
from rudnn_conformance.suite import Case, Layout, RunSettings, Stratum, Trial
from rudnn_reference import components as models

_ANSWERS = ("the stage before load_stage", "the stage", "the accumulator")


@dataclass(frozen=True, kw_only=True)
class BiasCase(Case):
    length: int | None = 1  # None for no bias
    tile: tuple[int, int] = (16, 16)
    stage_type: str = "float32"
    first: int = 0  # the first tile's n_offset
    layout: Layout = CONTIGUOUS


@triton.jit
def _probe(out: Value, variants: Value, state: Value, first: Value, rows: tl.constexpr, config: tl.constexpr) -> None:
    number = tl.program_id(0)
    width: tl.constexpr = config.width
    bias = TensorView.new(state)
    reader = BiasGlobalReader.new(None if bias is None else bias.matrix().cut_cols(first + number * width), config)
    loaded = reader.load_stage()
    tl.store(variants + number, loaded.stage() is not None)
    if loaded.stage() is not None:
        put(out, 3 * number, reader.stage().load_tile(0, 0, rows, width).values)
        put(out, 3 * number + 1, loaded.stage().load_tile(number, 0, rows, width).values)
    dirty = Tile.zeros(rows, width, tl.float32).fill(7)
    put(out, 3 * number + 2, dirty.copy_from(loaded.stage(), "acc", rows, width, 16).values)


def check(case: BiasCase, trial: Trial) -> None:
    (rows, width), stage_type = case.tile, getattr(torch, case.stage_type)
    bias = None
    if case.length is not None:
        plain = trial.values.normal("bias", (case.length,)).to(case.torch_dtype)
        awkward = probes.awkward(trial.values, "bias", (case.length,), case.torch_dtype)
        bias = trial.place("bias", plain.where(awkward == 0, awkward), case.layout)  # a 0 would look like padding
    offsets = range(case.first, max(case.first, case.length or 0) + width, width)  # the last lies wholly past N
    out = probes.output(trial, "out", (len(offsets), 3, rows, width))
    variants = probes.output(trial, "variants", (len(offsets),), torch.int8)
    config = StageMemoryConfig(width, probes.triton_type(stage_type))
    probes.run(trial, _probe, out, variants, TensorView.state(bias), case.first, rows, config, programs=len(offsets))

    trial.exact("whether there is a stage", variants, torch.full(variants.shape, bias is not None))
    for got, offset in zip(out, offsets, strict=True):
        view = None if bias is None else models.TensorView.new(bias).matrix().cut_cols(offset)
        reader = models.BiasGlobalReader.new(view, models.StageMemoryConfig(width, stage_type))
        stages = (reader.stage(), reader.load_stage().stage())
        tiles = [None if stage is None else stage.load_tile(0, 0, rows, width) for stage in stages]
        tiles.append(models.Tile.zeros(rows, width, torch.float32).copy_from(stages[1], "acc", rows, width, 16))
        for name, answer, tile in zip(_ANSWERS, got, tiles, strict=True):
            if tile is not None:
                trial.exact(name, answer, tile.values.mid)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    dtypes = settings.supports.dtypes
    tiles, types = st.sampled_from([(16, 16), (1, 16), (8, 32), (32, 8)]), st.sampled_from(dtypes)
    firsts = st.one_of(st.just(0), between(1, 9))
    cases = probes.cases_of(BiasCase, settings, length=lengths(1, 70), tile=tiles, stage_type=types, first=firsts)
    several = between(33, 47)
    yield Stratum("any", cases(), 6)
    yield Stratum("none", cases(length=None), 2)
    yield Stratum("square tile", cases(tile=(16, 16), length=several))
    for dtype, stage_type in itertools.product(dtypes, repeat=2):
        yield Stratum(f"{dtype} staged as {stage_type}", cases(dtype=dtype, stage_type=stage_type, length=several))
    for kind in ("strided", "misaligned", "broadcast", "huge"):
        length = between(5, 8) if kind == "huge" else several
        laid_out = cases(layout=layouts_of_kind(1, kind, any_axis=True), length=length, first=0)
        yield Stratum(f"{kind} bias", laid_out, huge=kind == "huge")


SUITE = Suite("bias", BiasCase, strata, check)
