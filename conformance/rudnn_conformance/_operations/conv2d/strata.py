"""The strata that every run of conv2d reaches."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from hypothesis import strategies as st

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, between, lengths
from rudnn_conformance._operations.conv2d.check import DEFAULTS, Conv2dCase
from rudnn_conformance._operations.shared import product_strata
from rudnn_conformance._operations.shared.common_strata import any_layout, by_dtype, subsets, tracked
from rudnn_conformance._operations.shared.stratum_specs import Cases, Fields, StratumSpec, crossed
from rudnn_conformance.suite import Layout, RunSettings, Stratum, strategies

_TENSOR_LAYOUTS = ("input_layout", "weight_layout", "grad_layout")
_PLAIN: Fields = dict.fromkeys(_TENSOR_LAYOUTS, CONTIGUOUS)
_NHWC = (0, 2, 3, 1)
_CHANNELS_LAST = Layout(order=_NHWC)

# Each option as one number, and as a pair of different ones.
_EVEN = {"stride": between(2, 3), "padding": between(1, 2), "dilation": between(2, 3)}
_UNEVEN = {
    "stride": st.sampled_from([(2, 1), (1, 2), (3, 2), (2, 4)]),
    "padding": st.sampled_from([(1, 0), (0, 1), (2, 1), (1, 3)]),
    "dilation": st.sampled_from([(2, 1), (1, 2), (3, 2)]),
}
_IN_USE = {name: st.one_of(_EVEN[name], _UNEVEN[name]) for name in _EVEN} | {"groups": between(2, 3)}

# Layers that networks are made of, and that other kernels therefore give paths of their own.
_COMMON_OPTIONS: dict[str, Fields] = {
    "1 × 1": {"kernel": (1, 1)},
    "1 × 1, stride 2": {"kernel": (1, 1), "stride": 2},
    "1 × 1, padded": {"kernel": (1, 1), "padding": 1},
    "1 × 1, grouped": {"kernel": (1, 1), "groups": 2},
    "3 × 3": {"kernel": (3, 3), "padding": 1},
    "3 × 3, stride 2": {"kernel": (3, 3), "padding": 1, "stride": 2},
    "3 × 3, dilated": {"kernel": (3, 3), "padding": 2, "dilation": 2},
    "5 × 5": {"kernel": (5, 5), "padding": 2},
    "7 × 7, stride 2": {"kernel": (7, 7), "padding": 3, "stride": 2},
    "4 × 4 patches": {"kernel": (4, 4), "stride": 4},
}


def _pairs(low: int, high: int) -> st.SearchStrategy[tuple[int, int]]:
    return st.tuples(between(low, high), between(low, high))


def strata(settings: RunSettings) -> Iterator[Stratum]:
    supports, complete = settings.supports, product_strata.complete_call(settings)
    declared = [name for name in DEFAULTS if name in supports.features]
    options = {name: st.one_of(st.just(DEFAULTS[name]), _IN_USE[name]) for name in declared}

    def cases(few: bool = False, **fixed: Any) -> st.SearchStrategy[Conv2dCase]:
        channels = between(2, 3) if few else lengths(1, 20 if settings.thorough else 9)
        fields = {
            "batch": between(1 + few, 3 if settings.thorough else 2),
            "channels": channels,
            "filters": channels,
            "image": _pairs(3, 4) if few else _pairs(1, 10 if settings.thorough else 7),
            "kernel": _pairs(1 + few, 3 - few),
        }
        fields |= dict.fromkeys(_TENSOR_LAYOUTS, any_layout(settings, 4)) | ({} if few else options)
        return strategies.cases(Conv2dCase, settings, **product_strata.shared_fields(settings) | fields | fixed)

    exact = partial(cases, **complete, regime="integers")
    yield from by_dtype(settings, "any", cases(), 2)
    yield from _options(settings, exact, declared)
    yield from _shapes(settings, exact)
    for name, layer_options in _COMMON_OPTIONS.items():
        if settings.thorough and layer_options.keys() - {"kernel"} <= {*declared}:
            common = exact(**DEFAULTS | layer_options, image=_pairs(8, 13), channels=st.sampled_from((3, 8, 16)))
            yield from by_dtype(settings, name, common, multiple=1)
            # Small integers show no loss of precision, so the same layer gets random data, on whole tiles of channels.
            whole: Fields = {"batch": 1, "channels": 64, "filters": 64, "image": (8, 8), "gradients": ()}
            sampled = cases(**DEFAULTS | layer_options, **whole, **_PLAIN, regime="normal", statistical=True)
            yield from by_dtype(settings, f"errors of {name}", sampled, multiple=1)
    deep = {"channels": between(96, 140), "kernel": (2, 2), "image": _pairs(2, 3), "batch": 1, "filters": between(1, 4)}
    yield from product_strata.shared_strata(settings, cases, 4, deep | DEFAULTS, _fives)
    if "strided" in supports.layouts:
        aligned = st.sampled_from((16, 32))  # so that a kernel may take its wide loads
        layouts: Fields = dict.fromkeys(_TENSOR_LAYOUTS, _CHANNELS_LAST)
        yield from by_dtype(settings, "channels last", exact(**layouts, channels=aligned, filters=aligned, groups=1))
        for name in ("input", "weight", "grad")[: 2 + supports.gradients]:
            alone = exact(**_PLAIN | {f"{name}_layout": _CHANNELS_LAST}, few=True)
            yield from by_dtype(settings, f"channels last, the {name} alone", alone, multiple=1)
        if settings.thorough:
            whole = {"batch": 2, "channels": 64, "filters": 64, "image": (8, 8), "kernel": (1, 1)}
            sampled = cases(**complete, **DEFAULTS, **whole, **layouts, regime="normal")
            yield from by_dtype(settings, "channels last, random data", sampled, multiple=1)
    if "ranks" in supports.features:
        layouts = dict.fromkeys(("input_layout", "grad_layout"), any_layout(settings, 3))
        yield from by_dtype(settings, "no batch axis", exact(batch=None, **layouts))
    if "empty" in supports.features:
        yield Stratum("empty batch", exact(batch=0), 3 if settings.thorough else 1)
    if settings.thorough:
        yield from layer_strata(settings)

    # Rows of the last axis are the samples of the statistics, so each result needs a good many.
    layer = partial(Conv2dCase, channels=96, filters=32, image=(8, 12), kernel=(3, 3), bias=complete["bias"])
    yield from tracked(settings, "3 × 3, 96 to 32 channels", layer, ())
    if supports.gradients:
        shape: Fields = {"batch": 1, "channels": 4, "filters": 32, "image": (18, 34), "kernel": (3, 3)}
        sampled = cases(**complete, **shape, **_PLAIN, **DEFAULTS, regime="normal", statistical=True, plan=())
        yield from by_dtype(settings, "errors of the gradients", sampled, multiple=1)


def _fives(tensor: str) -> Fields:
    kernel = (5, 5) if tensor == "weight" else (1, 2)
    return DEFAULTS | {"batch": 5, "channels": 5, "filters": 5, "image": (5, 6), "kernel": kernel, "plan": ()}


def _options(settings: RunSettings, cases: Cases, declared: list[str]) -> Iterator[Stratum]:
    roomy = partial(cases, image=_pairs(7, 10), kernel=_pairs(2, 3), channels=between(2, 4), filters=between(2, 4))
    for name in declared:
        if name != "groups":
            yield from by_dtype(settings, f"{name} that differs by axis", roomy(**{name: _UNEVEN[name]}))
            far = cases(few=True, batch=1, image=_pairs(19, 21), plan=(), **{name: between(9, 18)})
            if settings.thorough:
                yield from by_dtype(settings, f"large {name}", far, multiple=1)
    # Each subset of the options may have a path of its own. rudnn's kernels have one, which takes them all.
    for chosen in subsets(declared) if settings.thorough else [tuple(declared)]:
        fixed = DEFAULTS | {name: _IN_USE[name] for name in chosen}
        yield Stratum(" and ".join(chosen), roomy(**fixed), 3 if settings.thorough else 2)
    if "padding" in declared:
        same = partial(roomy, padding="same", stride=1)
        even_side = st.sampled_from([(2, 2), (2, 3), (3, 4), (4, 1)])
        yield from by_dtype(settings, '"same" padding, uneven', same(dilation=1, kernel=even_side))
        yield from by_dtype(settings, '"same" padding', same())
        yield Stratum('"valid" padding', roomy(padding="valid"))
        padded = cases(padding=between(3, 4), image=_pairs(1, 2), few=True)
        yield from by_dtype(settings, "padding wider than the kernel", padded)
    if "stride" in declared:
        skipping = roomy(stride=between(3, 4), kernel=_pairs(1, 2), dilation=1)
        yield from by_dtype(settings, "stride wider than the kernel", skipping)
    if "groups" in declared:
        many = between(33, 40)
        wide = cases(groups=2, channels=many, filters=many, image=_pairs(2, 4), kernel=(1, 2), plan=())
        yield from by_dtype(settings, "groups wider than a tile", wide, multiple=1)
        yield Stratum("many groups", cases(few=True, groups=many, channels=1, batch=1, gradients=(), plan=()))
        yield from by_dtype(settings, "depthwise", roomy(groups=between(2, 5), channels=1, filters=1))
        yield from by_dtype(settings, "depthwise with a multiplier", roomy(groups=between(2, 3), channels=1))


def _shapes(settings: RunSettings, cases: Cases) -> Iterator[Stratum]:
    few = between(1, 3)
    thin = partial(cases, channels=few, filters=few, plan=())
    yield from by_dtype(settings, "1 × 1 kernel", cases(kernel=(1, 1), image=_pairs(2, 7)))
    yield from by_dtype(settings, "large kernel", thin(kernel=_pairs(4, 7), image=_pairs(7, 10)))
    # Patch embeddings, and sequences run as images, go past any number of taps that a kernel might unroll.
    long, short = between(33, 70), between(1, 2)
    for name, sides in (("8 to 16", _pairs(8, 16)), ("tall", st.tuples(long, short)), ("wide", st.tuples(short, long))):
        alone = thin(kernel=sides, image=_pairs(1, 3), channels=short, batch=1, **DEFAULTS)
        yield from by_dtype(settings, f"kernel, {name}", alone, multiple=1)
    square = between(2, 6).flatmap(lambda size: cases(channels=size, filters=size, image=(size, size), kernel=(2, 2)))
    yield from by_dtype(settings, "equal sizes", square)
    yield from by_dtype(settings, "one output pixel", thin(image=(1, 1), kernel=_pairs(2, 3), padding=0))
    small = {"image": _pairs(2, 4), "kernel": _pairs(1, 2), "groups": 1}
    for name in ("channels", "filters"):
        yield from by_dtype(settings, f"{name} past a tile", thin(**small, **{name: lengths(129, 200)}))
    large = thin(image=_pairs(34, 40), kernel=_pairs(1, 2), batch=1, stride=1, groups=1)
    yield from by_dtype(settings, "pixels past 1,024", large)
    for name, image in (("wide", st.tuples(few, lengths(129, 300))), ("tall", st.tuples(lengths(129, 300), few))):
        yield Stratum(f"{name} image", thin(image=image, batch=1, groups=1), 3 if settings.thorough else 1)
    yield from by_dtype(settings, "many small images", thin(**small, batch=between(5, 33)))
    many = {"batch": PAST_GRID_LIMIT, "channels": 1, "filters": 1, "image": (1, 1), "kernel": (1, 1)}
    if "huge" in settings.supports.layouts:
        yield Stratum("batch past a grid's limit", thin(**many, **_PLAIN, **DEFAULTS, gradients=()))


class _Layer(NamedTuple):
    channels: int  # this and `filters` are those of one group
    filters: int
    image: tuple[int, int]
    kernel: tuple[int, int]
    stride: int | tuple[int, int] = 1
    padding: int | tuple[int, int] = 0
    dilation: int = 1
    groups: int = 1


# The convolutions of real networks, scaled down, as other people's kernels are likely to tell them apart.
_LAYERS = {
    "7 × 7 stem": _Layer(3, 16, (32, 32), (7, 7), stride=2, padding=3),
    "patch embedding": _Layer(3, 32, (32, 48), (16, 16), stride=16),
    "2 × 2 downsampling": _Layer(32, 64, (12, 12), (2, 2), stride=2),
    "3 × 3 block": _Layer(64, 64, (8, 8), (3, 3), padding=1),
    "3 × 3 downsampling": _Layer(32, 64, (14, 14), (3, 3), stride=2, padding=1),
    "3 × 3 to an image": _Layer(8, 3, (16, 66), (3, 3), padding=1),
    "3 × 3 unpadded": _Layer(128, 32, (6, 6), (3, 3)),
    "atrous block": _Layer(32, 32, (10, 10), (3, 3), padding=4, dilation=4),
    "bottleneck": _Layer(256, 128, (8, 8), (1, 1)),
    "shortcut": _Layer(64, 128, (10, 10), (1, 1), stride=2),
    "grouped block": _Layer(8, 8, (8, 8), (3, 3), padding=1, groups=4),
    "depthwise downsampling": _Layer(1, 1, (14, 14), (3, 3), stride=2, padding=1, groups=32),
    "depthwise 3 × 3": _Layer(1, 1, (8, 8), (3, 3), padding=1, groups=64),
    "depthwise 7 × 7": _Layer(1, 1, (8, 36), (7, 7), padding=3, groups=8),
    "sequence": _Layer(32, 32, (1, 130), (1, 5), padding=(0, 2)),
}


def _activations(name: str, layout: Layout, *needs: str, weight: tuple[int, ...] = ()) -> StratumSpec:
    layouts = {"input_layout": layout, "grad_layout": layout, "weight_layout": Layout(order=weight)}
    return StratumSpec(name, layouts, needs)


_LAYOUTS = (
    StratumSpec("contiguous"),
    _activations("all channels last", _CHANNELS_LAST, "strided", weight=_NHWC),
    _activations("images channels last", _CHANNELS_LAST, "strided"),
)
_RARER_LAYOUTS = (
    _activations("cropped", Layout(gaps=(0, 8, 2, 2)), "sliced"),
    _activations("some channels, last", Layout(order=_NHWC, gaps=(0, 8, 0, 0)), "sliced", "strided", weight=_NHWC),
    _activations("some channels", Layout(gaps=(0, 8, 0, 0)), "sliced"),
    _activations("misaligned channels last", Layout(order=_NHWC, offset=1), "misaligned", "strided"),
)


def layer_strata(settings: RunSettings) -> Iterator[Stratum]:
    cross = partial(crossed, settings, partial(strategies.cases, Conv2dCase, settings, regime="integers"))
    for turn, (name, layer) in enumerate(_LAYERS.items()):
        fields, sizes, layouts = layer._asdict(), _sizes(layer), (*_LAYOUTS, _RARER_LAYOUTS[turn % 4])
        needs = tuple(option for option, default in DEFAULTS.items() if fields[option] != default)
        factors = (sizes, layouts, product_strata.passes(turn), product_strata.BIASES)
        yield from cross(StratumSpec(name, fields, needs), factors, turn)
        if turn % 3 == 0:
            yield from cross(StratumSpec(f"{name} again", fields | {"again": True}, needs), [sizes[:1]], turn)


def _sizes(layer: _Layer) -> list[StratumSpec]:
    height, width = layer.image
    taller = height + (height > 1)
    # Colour channels, and a depthwise layer's single one, stay as they are.
    widths = {name: getattr(layer, name) for name in ("channels", "filters", "groups")}
    ragged: Fields = {name: size + 3 for name, size in widths.items() if size > 4}
    return [
        StratumSpec("even", {"batch": 2}),
        StratumSpec("odd image", {"batch": 3 if height * width < 100 else 2, "image": (taller, width + 1)}),
        StratumSpec("odd channels", {"batch": 1, "image": (height, width + 3), **ragged}),
    ]
