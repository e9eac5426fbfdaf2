"""The strata that every run of softmax reaches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, between, layouts_of_kind, lengths, plans
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._operations.shared.common_strata import any_layout, by_dtype, layout_strata, tracked
from rudnn_conformance._operations.shared.softmax_rows import PATTERNS, REGIMES
from rudnn_conformance._operations.shared.stratum_specs import Cases, Factor, Fields, StratumSpec, crossed, supported
from rudnn_conformance._operations.softmax.check import SoftmaxCase
from rudnn_conformance.suite import Layout, RunSettings, Stratum, strategies

_PLAIN: Fields = dict.fromkeys(("x_layout", "grad_layout"), CONTIGUOUS)
_SMALL_PLANS = plans(rows=(4, 1, 2, 16), cols=(32, 16, 64))
_SCALES = {"zero": st.just(0.0), "negative": st.sampled_from((-1.0, -0.3)), "positive": st.sampled_from((0.125, 1.7))}


def strata(settings: RunSettings) -> Iterator[Stratum]:
    supports, few = settings.supports, between(2, 4)
    gradients = ("x",) if supports.gradients else ()

    def cases(rank: int = 2, **fixed: Any) -> st.SearchStrategy[SoftmaxCase]:
        fields = {
            "others": st.tuples(*[few] * (rank - 1)),
            "length": lengths(1, 200),
            "gradients": st.sampled_from([(), *[gradients] * 3]),
            "x_layout": any_layout(settings, rank),
            "grad_layout": any_layout(settings, rank),
            "plan": st.one_of(st.just(()), _SMALL_PLANS) if settings.forces_plans else (),
        }
        return strategies.cases(SoftmaxCase, settings, **fields | fixed)

    complete = partial(cases, gradients=gradients)
    yield from by_dtype(settings, "any", cases(others=st.tuples(lengths(1, 33))), 3)
    yield from _values(settings, complete)
    yield from _options(settings, complete)
    yield from _shapes(settings, complete)
    rank = 3 if "ranks" in supports.features else 2
    ranks, fives = {"x": rank, "grad": rank * supports.gradients}, {"others": (5,) * (rank - 1), "length": 5}
    yield from layout_strata(settings, partial(complete, rank, length=lengths(2, 70)), ranks, lambda _: fives)
    if "strided" in supports.layouts:
        strided = layouts_of_kind(2, "strided")
        yield from by_dtype(settings, "strided matrix", complete(x_layout=strided, length=lengths(2, 70)))
    if supports.gradients and "broadcast" in supports.layouts:
        yield from by_dtype(settings, "gradient of a sum", complete(grad_of_sum=True))
    yield from by_dtype(settings, "repeated calls", complete(again=True, x_layout=CONTIGUOUS, length=lengths(2, 70)))
    if settings.thorough:
        yield from layer_strata(settings)

    for length in (63, 2047):
        yield from tracked(settings, f"48 × {length}", partial(SoftmaxCase, others=(48,), length=length), gradients)
    if settings.forces_plans:
        many_steps = complete(others=(32,), length=500, plan=(("rows", 32), ("cols", 16)), statistical=True, **_PLAIN)
        yield Stratum("errors over many steps", many_steps)


def _values(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    """Each regime and pattern twice: in a row that one tile may hold, and in one that takes several."""
    small_tiles = {"length": lengths(129, 200), "plan": _SMALL_PLANS}  # the cheaper way to have several
    several = small_tiles if settings.forces_plans else {"length": between(1025, 9000)}
    named = [(regime, {"regime": regime}) for regime in REGIMES]
    named += [(f"−inf in {pattern}", {"hidden": pattern}) for pattern in _patterns(settings)]
    for name, fixed in named:
        yield from by_dtype(settings, name, cases(**fixed, length=lengths(2, 200), plan=()))
        yield Stratum(f"{name}, several tiles", cases(**fixed, **several), 2 if settings.thorough else 1)
    for regime in ("below any sentinel", "lowest"):
        holed = cases(regime=regime, hidden="some", length=lengths(4, 200))
        yield from by_dtype(settings, f"{regime}, beside −inf", holed)


def _patterns(settings: RunSettings) -> tuple[str, ...]:
    return PATTERNS if settings.supports.empty_rows else PATTERNS[:-1]


def _options(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    features = settings.supports.features
    masked = {"mask": True, "hidden": "some"} if "mask" in features else {}
    rows, holed = partial(cases, length=lengths(2, 200)), partial(cases, **masked, length=lengths(4, 200))
    if masked:
        for pattern in _patterns(settings):
            yield from by_dtype(settings, f"mask hides {pattern}", rows(mask=True, hidden=pattern))
        for regime in ("below any sentinel", "lowest"):
            yield from by_dtype(settings, f"{regime}, beside a mask", holed(regime=regime))
        rank = 3 if "ranks" in features else 2
        dims = st.sampled_from(range(-1, -rank - 1, -1)) if "dim" in features else -1
        for axis in range(rank - 1):
            shared = cases(rank, **masked, mask_shared=axis, dim=dims, length=lengths(2, 70))
            yield from by_dtype(settings, f"mask shared along axis {axis}", shared)
        # Stride 0 is left to the strata above: along a row it could hide all of it.
        kinds = [kind for kind in settings.supports.layouts if kind != "broadcast"]
        narrowed = replace(settings, supports=Supports(layouts=kinds))
        with_mask = partial(cases, **masked, length=between(3, 40))
        yield from layout_strata(narrowed, with_mask, {"mask": 2}, lambda _: {"others": (5,), "length": 9})
    if "scale" in features:
        for name, scale in _SCALES.items():
            regimes = st.sampled_from(("normal", "wide", "offset"))
            yield from by_dtype(settings, f"{name} scale", rows(scale=scale, regime=regimes))
            if masked:
                yield from by_dtype(settings, f"{name} scale and a mask", holed(scale=scale))


def _shapes(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    features, two = settings.supports.features, {"others": (2,), "plan": ()}
    yield from by_dtype(settings, "one entry", cases(length=1))
    powers = st.sampled_from([2**power for power in range(1, 13)])
    yield from by_dtype(settings, "power of two", cases(length=powers, **two))
    for name, nudge in (("one past", 1), ("one short of", -1)):
        edges = st.sampled_from([2**power + nudge for power in range(7, 11)])
        yield from by_dtype(settings, f"{name} a power of two", cases(length=edges, **two))
    yield from by_dtype(settings, "square", lengths(2, 33).flatmap(lambda size: cases(others=(size,), length=size)))
    tall = cases(others=st.tuples(between(129, 300)), length=between(2, 20), plan=())
    yield from by_dtype(settings, "many rows", tall)
    # In the longest, a float16 sum of equal exponentials would overflow.
    for least, regime in ((1024, "normal"), (8192, "peak last"), (32_768, "rising"), (65_536, "equal")):
        long_rows = cases(length=between(least + 1, least + 200), regime=regime, **two)
        yield from by_dtype(settings, f"rows past {least:,}", long_rows, multiple=1)
    many = {"others": (PAST_GRID_LIMIT,), "length": 2, "plan": ()}
    if "huge" in settings.supports.layouts:
        yield Stratum("rows past a grid's limit", cases(**many, **_PLAIN))

    ranks = (1, 2, 3, 4, 5) if "ranks" in features else (2,)
    for rank in ranks:
        if rank != 2:
            yield from by_dtype(settings, f"rank {rank}", cases(rank, length=lengths(2, 33), plan=()))
    if settings.sends_extras:
        yield Stratum("rank 0", cases(1, length=None, **_PLAIN))
    if "dim" in features:
        for rank, dim in ((2, 0), (2, 1), (2, -2), (3, 0), (3, 1), (3, -2), (4, 1), (4, -2)):
            if rank in ranks and (settings.thorough or dim >= 0):
                yield from by_dtype(settings, f"dim {dim} of {rank}", cases(rank, dim=dim, length=lengths(2, 70)))
        yield from by_dtype(settings, "long columns", cases(dim=0, length=between(1025, 1300), plan=()))
    if "empty" in features:
        yield Stratum("no rows", cases(others=(0,)))
        yield Stratum("rows of no entries", cases(length=0))


# The softmaxes of real models, scaled down, as other people's kernels are likely to tell them apart.
# `dim`, and three shapes: powers of two, then even sizes, then odd ones.
_LAYERS: dict[str, tuple[int, tuple[tuple[int, ...], ...]]] = {
    "router": (-1, ((2048, 8), (1030, 60), (1027, 15))),
    "classifier": (-1, ((128, 256), (36, 1000), (65, 365))),
    "wide rows": (-1, ((16, 2048), (10, 3000), (9, 4099))),
    "small vocabulary": (-1, ((2, 16_384), (4, 10_000), (3, 12_289))),
    "vocabulary": (-1, ((1, 65_536), (2, 32_000), (1, 50_257))),
    "attention scores": (-1, ((2, 2, 64, 64), (2, 4, 20, 200), (3, 3, 33, 77))),
    "decoding scores": (-1, ((2, 8, 1, 1024), (2, 4, 1, 1500), (3, 5, 1, 577))),
    "segmentation": (1, ((2, 8, 32, 32), (2, 150, 10, 12), (1, 21, 33, 35))),
    "pooling over time": (1, ((2, 128, 64), (2, 1030, 12), (3, 77, 131))),
    "columns": (0, ((128, 256), (20, 1030), (1031, 33))),
}
_VALUES = (StratumSpec("wide", {"regime": "wide"}), StratumSpec("all negative", {"regime": "all negative"}))
_MASKED_BACK: Fields = {"hidden": "back", "mask": True}
_HIDDEN = (
    StratumSpec("−inf in front", {"hidden": "front"}),
    StratumSpec("scaled and masked", _MASKED_BACK | {"scale": 0.125, "mask_shared": 0}, ("mask", "scale")),
)
_PASSES = (StratumSpec("inference"), StratumSpec("training", {"gradients": ("x",)}, ("gradients",)))
_AGAIN = StratumSpec("called again", {"again": True})
# Rows of odd length start off alignment, and a lost first entry shows only if it holds the weight.
_PEAK_FIRST = StratumSpec("peak first", {"regime": "peak first"})
_SHARED_GRADIENT = StratumSpec(
    "shared gradient", {"gradients": ("x",), "grad_layout": Layout(repeated=0)}, ("gradients", "broadcast")
)


def layer_strata(settings: RunSettings) -> Iterator[Stratum]:
    cross = partial(crossed, settings, partial(strategies.cases, SoftmaxCase, settings))
    hidden = supported(_HIDDEN, settings)
    for turn, (name, (dim, shapes)) in enumerate(_LAYERS.items()):
        rank, sizes = len(shapes[0]), [_size(shape, dim) for shape in shapes]
        layer = StratumSpec(name, {"dim": dim}, ("ranks",) * (rank != 2) + ("dim",) * (dim != -1))
        values = (*_VALUES, hidden[turn % len(hidden)])
        yield from cross(layer, (sizes, _layouts(rank, turn), values, _PASSES), turn)
        yield from cross(layer, ([sizes[turn % 3]], [_SHARED_GRADIENT if turn % 2 else _AGAIN]), turn)
        if dim == -1:
            yield from cross(layer, (sizes[2:], [_PEAK_FIRST]), turn)


def _size(shape: tuple[int, ...], dim: int) -> StratumSpec:
    others = tuple(size for axis, size in enumerate(shape) if axis != dim % len(shape))
    return StratumSpec(" × ".join(map(str, shape)), {"others": others, "length": shape[dim]})


def _layouts(rank: int, turn: int) -> Factor:
    def both(name: str, layout: Layout, kind: str) -> StratumSpec:
        return StratumSpec(name, {"x_layout": layout, "grad_layout": layout}, (kind,))

    permuted = Layout(order=(1, 0) if rank == 2 else (0, *range(2, rank), 1))  # channels last, for images
    swapped = Layout(order=(*range(rank - 3), rank - 2, rank - 3, rank - 1))
    return (
        StratumSpec("contiguous"),
        both("permuted", permuted, "strided"),
        both("sliced", Layout(gaps=(*[1] * (rank - 1), (8, 3)[turn % 2])), "sliced"),
        both("transposed", swapped, "transposed") if rank > 2 else both("misaligned", Layout(offset=1), "misaligned"),
    )
