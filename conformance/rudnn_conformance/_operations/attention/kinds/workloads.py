"""Kinds of case shaped like the calls of real models, which are what kernels have special paths for.

Each phase meets each way of hiding keys in a few variants. Every other trait is dealt out among those variants,
so its first values all meet that pair. The deal is fixed: the seed changes only lengths and tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.strategies import between
from rudnn_conformance._cases.values import raw_stream
from rudnn_conformance._operations.attention.drawing import EVERY_GRADIENT, SAME, Kind, plainest_head_size
from rudnn_conformance._operations.attention.kinds.pins import COUNTING, HALF_TYPES

Pins = dict[str, Any]

_HIDING: dict[str, tuple[Pins, tuple[str, ...]]] = {
    "nothing hidden": ({}, ()),
    "causal": ({"causal": True}, ("causal",)),
    "padded keys": ({"mask": "padded batch", "mask_axes": "b11k"}, ("hiding",)),
    "padded keys as a bias": ({"mask": "padded batch", "mask_axes": "b11k", "mask_as": "lowest"}, ("bias",)),
    "a causal mask": ({"mask": "lower right", "mask_axes": "11qk"}, ("hiding",)),
    "a padded causal mask": ({"mask": "padded lower right", "mask_axes": "b1qk"}, ("hiding",)),
    "a mask with holes": ({"mask": "most", "mask_axes": "b1qk"}, ("hiding",)),
    "a position bias": ({"bias": "normal", "mask_axes": "1hqk"}, ("bias",)),
    "a bias for each key": ({"bias": "normal", "mask_axes": "1h1k"}, ("bias",)),
}
_BY_TOKEN = (0, 2, 1, 3)
_STORAGE = (
    (Layout(), ()),
    (Layout(order=_BY_TOKEN, gaps=(0, 0, 24, 0)), ("transposed", "sliced")),  # the start of a longer cache
    (Layout(order=_BY_TOKEN, gaps=(0, 4, 0, 0)), ("transposed", "sliced")),  # a part of a fused projection
)


@dataclass(frozen=True)
class _Phase:
    name: str
    pins: Pins
    hiding: Sequence[str]
    head_sizes: Sequence[tuple[int, int]] = ((64, 64), (128, 128), (80, 80))  # D and Dv
    traits: dict[str, Sequence[Any]] = field(default_factory=dict)  # in place of the usual values
    variants: int = 2
    needs: tuple[str, ...] = ()


_SERVING: dict[str, Sequence[Any]] = {"gradients": [()], "key_heads": [2], "scores": ("channels", "gentle", "sink")}
_ONE_HEAD = {"batch": 1, "key_heads": 1, "group": 1}
_PHASES = (
    _Phase(
        "decoding",
        {"queries": 1, "keys": between(260, 330)},
        ("nothing hidden", "padded keys", "padded keys as a bias", "a bias for each key"),
        traits=_SERVING | {"law": ("interleave", "overwrite", ""), "group": (2, 1, 2)},
        variants=3,
        needs=("cross",),
    ),
    _Phase(
        "decoding from a long cache",
        {"queries": 1, "keys": between(4200, 4300), "batch": 1, "gradients": (), "scores": "sink"},
        ("nothing hidden",),
        ((128, 128),),
        variants=1,
        needs=("cross",),
    ),
    _Phase(
        "large scores",
        {"queries": SAME, "keys": between(20, 40), "batch": 1, "values": "outliers"},
        ("nothing hidden", "causal"),
        ((256, 256), (256, 256), (128, 128), (96, 96)),
        {"scores": ("steep", "levels", "offset keys")},
        variants=4,
    ),
    _Phase(
        "a few queries",
        {"queries": between(3, 8), "keys": between(130, 200)},
        ("nothing hidden", "a padded causal mask", "a position bias"),
        traits=_SERVING,
        needs=("cross",),
    ),
    _Phase(
        "a prompt",
        {"queries": SAME, "keys": between(258, 280)},
        ("causal", "padded keys", "a padded causal mask", "a mask with holes", "a bias for each key"),
    ),
    _Phase(
        "two layers",
        {"queries": SAME, "keys": between(130, 140), "batch": 1, "law": "interleave"},
        ("causal",),
        ((64, 64),),
    ),
    _Phase(
        "a chunk of a prompt",
        {"queries": between(258, 270), "keys": between(340, 380), "batch": 1},
        ("causal", "a causal mask"),
        needs=("cross",),
    ),
    _Phase(
        "cross attention",
        {"queries": between(530, 560), "keys": between(513, 519), **_ONE_HEAD},
        ("nothing hidden", "a position bias"),
        ((80, 80), (160, 160), (40, 40)),
        {"gradients": [EVERY_GRADIENT]},
    ),
    _Phase(
        "a long prompt",
        {"queries": SAME, "keys": between(530, 570), **_ONE_HEAD},
        ("causal",),
        ((128, 128), (128, 128), (192, 128), (64, 192), (256, 256)),
        {"gradients": [EVERY_GRADIENT], "scores": ("gentle", "rising", "normal", "cliff")},
        variants=4,
    ),
    _Phase(
        "more tiles than a GPU runs at once",
        {"queries": SAME, "keys": 130, "batch": 5, "key_heads": 14, "group": 1, "gradients": ()},
        ("causal",),
        ((16, 16),),
        variants=1,
    ),
)


def workload_kinds(settings: RunSettings) -> Iterator[Kind]:
    if (
        not settings.foreign and settings.device == "cpu"
    ):  # interpreted, rudnn's kernels meet several tiles under small plans
        return
    for phase in _PHASES:
        for hiding in phase.hiding:
            pins, needs = _HIDING[hiding]
            name, variants = f"{phase.name}, {hiding}", phase.variants * (1 if settings.profile == "quick" else 2)
            for number, dealt in enumerate(_deal(name, _traits(phase, settings), variants), 1):
                fields = {"batch": 2} | COUNTING | _as_fields(dealt, settings) | phase.pins | pins
                yield Kind(f"{name}, variant {number}", fields, needs + phase.needs, (dealt["dtype"],), minor=True)


def _traits(phase: _Phase, settings: RunSettings) -> dict[str, Sequence[Any]]:
    """The values of each trait, the most telling first."""
    supports = settings.supports
    usual: dict[str, Sequence[Any]] = {
        "dtype": sorted(supports.dtypes, key=lambda dtype: dtype not in HALF_TYPES),
        "head_sizes": phase.head_sizes,
        "group": (2, 1),
        "key_heads": [1],
        "scale": (None, 0.2),
        "scores": ("gentle", "channels", "rising", "peaked"),
        "gradients": (EVERY_GRADIENT, ("q", "v"), ("k", "bias"), ()),
        "storage": [layout for layout, needs in _STORAGE if set(needs) <= set(supports.layouts)],
    }
    return usual | phase.traits


def _deal(name: str, traits: dict[str, Sequence[Any]], variants: int) -> list[Pins]:
    columns = []
    for trait, values in traits.items():
        column = [values[turn % len(values)] for turn in range(variants)]
        columns.append([column[at] for at in raw_stream(0, f"{name}/{trait}", variants).argsort()])
    return [dict(zip(traits, row, strict=True)) for row in zip(*columns, strict=True)]


def _as_fields(dealt: Pins, settings: RunSettings) -> Pins:
    fields = dict(dealt)
    head_size, value_size = (plainest_head_size(settings.supports, size) for size in fields.pop("head_sizes"))
    layouts = dict.fromkeys(("q_layout", "k_layout", "v_layout", "upstream_layout"), fields.pop("storage"))
    return fields | layouts | {"head_size": head_size, "value_size": value_size}
