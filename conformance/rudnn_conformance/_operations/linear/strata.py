"""The strata that every run of linear reaches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, TILES, between, layouts_of_kind, lengths, plans
from rudnn_conformance._operations.linear.check import LinearCase
from rudnn_conformance._operations.shared import product_strata
from rudnn_conformance._operations.shared.common_strata import any_layout, by_dtype, tracked
from rudnn_conformance._operations.shared.stratum_specs import Cases, Fields, StratumSpec, crossed
from rudnn_conformance.suite import Layout, RunSettings, Stratum, strategies

_LAYOUT_FIELDS = ("input_layout", "weight_layout", "bias_layout", "grad_layout")
_PLAIN: Fields = dict.fromkeys(_LAYOUT_FIELDS, CONTIGUOUS)
_COLUMN_MAJOR = Layout(order=(1, 0))


def strata(settings: RunSettings) -> Iterator[Stratum]:
    supports, complete = settings.supports, product_strata.complete_call(settings)

    def cases(few: bool = False, **fixed: Any) -> st.SearchStrategy[LinearCase]:
        size = between(2, 5) if few else lengths(1, 130 if settings.thorough else 66)
        layouts = dict.fromkeys(("input_layout", "weight_layout", "grad_layout"), any_layout(settings, 2))
        fields = {"rows": st.tuples(size), "depth": size, "cols": size} | layouts
        return strategies.cases(LinearCase, settings, **product_strata.shared_fields(settings) | fields | fixed)

    yield from by_dtype(settings, "any", cases(), 3)
    yield from _shapes(settings, partial(cases, **complete))
    deep = {"rows": st.tuples(between(1, 20)), "depth": lengths(384, 700), "cols": between(1, 20)}
    yield from product_strata.shared_strata(settings, cases, 2, deep, lambda _: {"rows": (5,), "depth": 5, "cols": 5})
    yield from by_dtype(settings, "NaN in one row", cases(nan_row=True, regime="normal", gradients=()))
    if "strided" in supports.layouts:
        for name in ("input", "weight"):
            aligned = st.sampled_from((16, 48, 80))  # so that a kernel may take its wide or descriptor loads
            shape: Fields = {"rows": st.tuples(aligned), "depth": aligned, "cols": aligned}
            layouts: Fields = _PLAIN | {f"{name}_layout": _COLUMN_MAJOR}
            yield from by_dtype(settings, f"column-major {name}", cases(**complete, **shape, **layouts))
    if "ranks" in supports.features:
        yield from _ranks(settings, partial(cases, **complete))
    if "empty" in supports.features:
        for name, empty in (("rows", (0,)), ("depth", 0), ("cols", 0)):
            yield Stratum(f"no {name}", cases(**complete, few=True, **{name: empty}), 3 if settings.thorough else 1)
    if settings.thorough:
        yield from layer_strata(settings)

    sample = partial(LinearCase, rows=(48,), depth=2047, cols=48, bias=complete["bias"])
    yield from tracked(settings, "48 × 2047 × 48", sample, ())
    yield from _errors(settings, partial(cases, **complete, **_PLAIN, regime="normal", statistical=True, plan=()))


def _errors(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    """Small integers show no loss of precision, so each path that a kernel is likely to have gets random data too."""
    shapes: dict[str, Fields] = {"whole tiles": {"rows": (128,), "depth": 128, "cols": 256}}
    if settings.supports.gradients:
        shapes["a long sum over M"] = {"rows": (1100,), "depth": 48, "cols": 48, "gradients": ("weight", "bias")}
        shapes["a long sum over N"] = {"rows": (48,), "depth": 48, "cols": 1100, "gradients": ("input",)}
    if settings.thorough:
        shapes["larger whole tiles"] = {"rows": (512,), "depth": 256, "cols": 256}
        shapes["a long sum over K"] = {"rows": (16,), "depth": 8192, "cols": 64, "gradients": ()}
        shapes["one row"] = {"rows": (1,), "depth": 256, "cols": 256}
    for name, shape in shapes.items():
        yield from by_dtype(settings, f"errors of {name}", cases(**shape), multiple=1)


def _shapes(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    few, exact = between(1, 20), partial(cases, regime="integers")
    square = lengths(2, 66).flatmap(lambda size: exact(rows=(size,), depth=size, cols=size))
    yield from by_dtype(settings, "square", square)
    whole = st.sampled_from((64, 16, 32, 128))
    yield from by_dtype(settings, "whole tiles", exact(rows=st.tuples(whole), depth=whole, cols=whole, **_PLAIN))
    for name, side in (("one past", 129), ("one short of", 127)):
        edge = st.sampled_from([1, *[side] * 200])  # 1 is for shrinking: an axis that does not matter goes
        tails = exact(rows=st.tuples(edge), depth=edge, cols=edge, plan=())
        yield from by_dtype(settings, f"{name} a tile each way", tails, multiple=1)
    odd_multiples = st.sampled_from([tile * count for count in (1, 3, 5) for tile in TILES])
    ones = cases(rows=st.tuples(few), depth=odd_multiples, cols=few, regime="ones")
    yield from by_dtype(settings, "K of 1, 3 or 5 tiles", ones)
    several = lengths(257, 330)
    tiles = {"rows": st.tuples(several), "depth": between(1, 40), "cols": several, "gradients": ()}
    yield from by_dtype(settings, "several tiles each way", exact(**tiles, plan=()))
    # More tiles than one group of a kernel's tile order holds, and a last group that is short.
    if settings.forces_plans:
        tiles |= {"rows": st.tuples(between(145, 240)), "cols": 33}
        yield Stratum("many small tiles", exact(**tiles, plan=(("rows", 16), ("cols", 16))))
    else:
        many_tiles = between(2100, 2400)
        for letter, rows, cols in (("M", many_tiles, several), ("N", several, many_tiles)):
            shape: Fields = {"rows": st.tuples(rows), "depth": between(2, 5), "cols": cols}
            yield Stratum(f"several groups of tiles along {letter}", exact(**shape, **_PLAIN))
    for axis, letter in (("rows", "M"), ("depth", "K"), ("cols", "N")):
        for name, size in ((f"{letter} of 1", st.just(1)), (f"{letter} past 1,024", between(1025, 1300))):
            others = few if "past" in name else lengths(2, 66)
            shape = {"rows": others, "depth": others, "cols": others, axis: size}
            yield from by_dtype(settings, name, exact(**shape | {"rows": st.tuples(shape["rows"])}, plan=()))
    split = plans(splits=(4, 3, 8)) if settings.forces_plans else ()
    very_deep = {"rows": st.tuples(between(1, 4)), "depth": between(8192, 8200), "cols": between(1, 4), "gradients": ()}
    yield Stratum("K past 8,192", exact(**very_deep, plan=split), 3 if settings.thorough else 1)
    very_wide = exact(rows=(2,), depth=between(1, 4), cols=between(8193, 8200), gradients=(), plan=())
    yield Stratum("N past 8,192", very_wide)
    many = {"rows": (PAST_GRID_LIMIT,), "depth": 2, "cols": 2, "gradients": (), "plan": ()}
    if "huge" in settings.supports.layouts:
        yield Stratum("rows past a grid's limit", exact(**many, **_PLAIN))


def _ranks(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    small = between(2, 5)
    for rank in (1, 3, 4):
        layouts = dict.fromkeys(("input_layout", "grad_layout"), any_layout(settings, rank))
        yield from by_dtype(settings, f"input of rank {rank}", cases(rows=st.tuples(*[small] * (rank - 1)), **layouts))
    for kind in ("transposed", "sliced", "broadcast"):
        if kind in settings.supports.layouts:
            layouts = dict.fromkeys(("input_layout", "grad_layout"), layouts_of_kind(3, kind, any_axis=True))
            yield from by_dtype(settings, f"{kind} batch of inputs", cases(rows=st.tuples(small, small), **layouts))
    if settings.sends_extras:  # torch takes these, but no model's layer sends them
        yield Stratum("weight of one axis", cases(cols=None, bias=False, **_PLAIN))
        yield Stratum("one bias for all", cases(scalar_bias=True, bias_layout=CONTIGUOUS))


# The layers of real models, scaled down, as other people's kernels are likely to tell them apart.
# M × K × N: whole tiles, then multiples of 8 with any number of rows, then odd sizes.
_LAYERS = {
    "one token": ((1, 1024, 128), (1, 264, 520), (1, 515, 259)),
    "a few tokens": ((16, 512, 128), (4, 328, 264), (9, 1027, 67)),
    "a batch of tokens": ((64, 256, 128), (34, 520, 72), (21, 259, 261)),
    "square projection": ((128, 256, 256), (154, 136, 136), (195, 129, 129)),
    "up projection": ((128, 64, 512), (150, 72, 296), (69, 33, 1027)),
    "down projection": ((64, 2048, 64), (130, 776, 40), (33, 1101, 65)),
    "vocabulary": ((16, 32, 4096), (6, 72, 2056), (15, 17, 5027)),
    "long batch": ((4096, 16, 32), (1030, 72, 24), (2115, 17, 9)),
    "narrow head": ((256, 256, 8), (130, 520, 2), (135, 261, 1)),
}
_LARGE = ((384, 512, 384), (290, 584, 264), (261, 705, 259))  # K of 8, 10 and 12 steps of 64

_SLICED, _MISALIGNED = Layout(gaps=(0, 64)), Layout(offset=1)


def _activations(name: str, layout: Layout, *needs: str, batched: bool = False) -> StratumSpec:
    return StratumSpec(name, {"input_layout": layout, "grad_layout": layout, "batched": batched}, needs)


_INPUTS = (
    StratumSpec("contiguous input"),
    _activations("sliced input", _SLICED, "sliced"),
    _activations("sequence first", Layout(order=(1, 0, 2)), "ranks", "transposed", batched=True),
    _activations("sliced sequences", Layout(gaps=(0, 1, 0)), "ranks", "sliced", batched=True),
)
_RARER_INPUTS = (
    _activations("column-major input", _COLUMN_MAJOR, "strided"),
    _activations("misaligned input", _MISALIGNED, "misaligned"),
    StratumSpec("sequences", {"batched": True, "grad_layout": Layout(repeated=1)}, ("ranks", "broadcast")),
)
_WEIGHTS = (
    StratumSpec("contiguous weight"),
    StratumSpec("column-major weight", {"weight_layout": _COLUMN_MAJOR}, ("strided",)),
)
_RARER_WEIGHTS = (
    StratumSpec("sliced weight", {"weight_layout": _SLICED}, ("sliced",)),
    StratumSpec("misaligned weight", {"weight_layout": _MISALIGNED, "bias_layout": _MISALIGNED}, ("misaligned",)),
)


def layer_strata(settings: RunSettings) -> Iterator[Stratum]:
    cross, bias = partial(crossed, settings, partial(_layer_cases, settings)), "bias" in settings.supports.features
    for turn, (name, shapes) in enumerate(_LAYERS.items()):
        sizes = _sizes(shapes)
        inputs, weights = (*_INPUTS, _RARER_INPUTS[turn % 3]), (*_WEIGHTS, _RARER_WEIGHTS[turn % 2])
        yield from cross(
            StratumSpec(name), (sizes, inputs, weights, product_strata.passes(turn), product_strata.BIASES), turn
        )
        yield from cross(StratumSpec(f"{name} again", {"again": True, "bias": bias}), [[sizes[turn % 3]]], turn)
    large = (_sizes(_LARGE), _WEIGHTS, product_strata.passes(0)[:2])
    yield from cross(StratumSpec("large layer", {"bias": bias}), large, 0)


def _sizes(shapes: tuple[tuple[int, int, int], ...]) -> list[StratumSpec]:
    return [StratumSpec(" × ".join(map(str, shape)), {"shape": shape}) for shape in shapes]


def _layer_cases(
    settings: RunSettings, shape: tuple[int, ...], batched: bool = False, **fields: Any
) -> st.SearchStrategy[Any]:
    rows, depth, cols = shape
    batch = next((size for size in (2, 3) if rows % size == 0), 1)
    leading = (batch, rows // batch) if batched else (rows,)
    return strategies.cases(LinearCase, settings, rows=leading, depth=depth, cols=cols, regime="integers", **fields)
