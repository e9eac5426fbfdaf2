"""Strata shaped like the calls of real models, which are what kernels have special paths for.

Each phase meets each way of hiding keys in a few variants. Every other trait is dealt out among those variants,
so its first values all meet that pair. The deal is fixed: the seed changes only lengths and tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rudnn_conformance._cases.values import raw_stream
from rudnn_conformance._operations.attention.strata.fields import COUNTING, EVERY_GRADIENT, SAME, head_size_near
from rudnn_conformance._operations.attention.strata.shapes import BY_TOKEN
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import Layout, RunSettings
from rudnn_conformance.suite.strategies import between

_PADDED_KEYS = {"mask": "padded batch", "mask_axes": "b11k"}
_NOTHING_HIDDEN = StratumSpec("nothing hidden")
_CAUSAL = StratumSpec("causal", {"causal": True}, ("causal",))
_PADDING = StratumSpec("padded keys", _PADDED_KEYS, ("hiding",))
_PADDING_BIAS = StratumSpec("padded keys as a bias", _PADDED_KEYS | {"mask_as": "lowest"}, ("bias",))
_CAUSAL_MASK = StratumSpec("a causal mask", {"mask": "lower right", "mask_axes": "11qk"}, ("hiding",))
_PADDED_CAUSAL = StratumSpec("a padded causal mask", {"mask": "padded lower right", "mask_axes": "b1qk"}, ("hiding",))
_HOLES = StratumSpec("a mask with holes", {"mask": "most", "mask_axes": "b1qk"}, ("hiding",))
_POSITION_BIAS = StratumSpec("a position bias", {"bias": "normal", "mask_axes": "1hqk"}, ("bias",))
_KEY_BIAS = StratumSpec("a bias for each key", {"bias": "normal", "mask_axes": "1h1k"}, ("bias",))
# The start of a longer cache, and a part of a fused projection.
_SLICES = (Layout(order=BY_TOKEN, gaps=(0, 0, 24, 0)), Layout(order=BY_TOKEN, gaps=(0, 4, 0, 0)))


@dataclass(frozen=True)
class _Phase:
    spec: StratumSpec
    hiding: Sequence[StratumSpec]
    head_sizes: Sequence[tuple[int, int]] = ((64, 64), (128, 128), (80, 80))  # D and Dv
    traits: dict[str, Sequence[Any]] = field(default_factory=dict)  # in place of the usual values
    variants: int = 2


_SERVING: dict[str, Sequence[Any]] = {"gradients": [()], "key_heads": [2], "scores": ("channels", "gentle", "sink")}
_ONE_HEAD = {"batch": 1, "key_heads": 1, "group": 1}
_LONG_CACHE = {"queries": 1, "keys": between(4200, 4300), "batch": 1, "gradients": (), "scores": "sink"}
_CHUNK = {"queries": between(258, 270), "keys": between(340, 380), "batch": 1}
_CROWD = {"queries": SAME, "keys": 130, "batch": 5, "key_heads": 14, "group": 1, "gradients": ()}
_PHASES = (
    _Phase(
        StratumSpec("decoding", {"queries": 1, "keys": between(260, 330)}, ("cross",)),
        (_NOTHING_HIDDEN, _PADDING, _PADDING_BIAS, _KEY_BIAS),
        traits=_SERVING | {"law": ("interleave", "overwrite", ""), "group": (2, 1, 2)},
        variants=3,
    ),
    _Phase(
        StratumSpec("decoding from a long cache", _LONG_CACHE, ("cross",)),
        (_NOTHING_HIDDEN,),
        ((128, 128),),
        variants=1,
    ),
    _Phase(
        StratumSpec("large scores", {"queries": SAME, "keys": between(20, 40), "batch": 1, "values": "outliers"}),
        (_NOTHING_HIDDEN, _CAUSAL),
        ((256, 256), (256, 256), (128, 128), (96, 96)),
        {"scores": ("steep", "levels", "offset keys")},
        variants=4,
    ),
    _Phase(
        StratumSpec("a few queries", {"queries": between(3, 8), "keys": between(130, 200)}, ("cross",)),
        (_NOTHING_HIDDEN, _PADDED_CAUSAL, _POSITION_BIAS),
        traits=_SERVING,
    ),
    _Phase(
        StratumSpec("a prompt", {"queries": SAME, "keys": between(258, 280)}),
        (_CAUSAL, _PADDING, _PADDED_CAUSAL, _HOLES, _KEY_BIAS),
    ),
    _Phase(
        StratumSpec("two layers", {"queries": SAME, "keys": between(130, 140), "batch": 1, "law": "interleave"}),
        (_CAUSAL,),
        ((64, 64),),
    ),
    _Phase(StratumSpec("a chunk of a prompt", _CHUNK, ("cross",)), (_CAUSAL, _CAUSAL_MASK)),
    _Phase(
        StratumSpec("cross attention", {"queries": between(530, 560), "keys": between(513, 519), **_ONE_HEAD}),
        (_NOTHING_HIDDEN, _POSITION_BIAS),
        ((80, 80), (160, 160), (40, 40)),
        {"gradients": [EVERY_GRADIENT]},
    ),
    _Phase(
        StratumSpec("a long prompt", {"queries": SAME, "keys": between(530, 570), **_ONE_HEAD}),
        (_CAUSAL,),
        ((128, 128), (128, 128), (192, 128), (64, 192), (256, 256)),
        {"gradients": [EVERY_GRADIENT], "scores": ("gentle", "rising", "normal", "cliff")},
        variants=4,
    ),
    _Phase(StratumSpec("more tiles than a GPU runs at once", _CROWD), (_CAUSAL,), ((16, 16),), variants=1),
)


def workload_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    if not settings.thorough and settings.device == "cpu":
        return  # interpreted, rudnn's kernels meet several tiles under small plans
    for phase in _PHASES:
        variants = phase.variants * (1 if settings.profile == "quick" else 2)
        for spec in (phase.spec | hiding for hiding in phase.hiding):
            for number, dealt in enumerate(_deal(spec.name, _traits(phase, settings), variants), 1):
                fields = {"batch": 2} | COUNTING | _as_fields(dealt, settings) | spec.fields
                yield StratumSpec(f"{spec.name}, variant {number}", fields, spec.needs, (dealt["dtype"],), minor=True)


def _traits(phase: _Phase, settings: RunSettings) -> dict[str, Sequence[Any]]:
    """The values of each trait, the most telling first."""
    supports = settings.supports
    usual: dict[str, Sequence[Any]] = {
        "dtype": sorted(supports.dtypes, key=lambda dtype: dtype == "float32"),
        "head_sizes": phase.head_sizes,
        "group": (2, 1),
        "key_heads": [1],
        "scale": (None, 0.2),
        "scores": ("gentle", "channels", "rising", "peaked"),
        "gradients": (EVERY_GRADIENT, ("q", "v"), ("k", "bias"), ()),
        "storage": (Layout(), *_SLICES) if {"transposed", "sliced"} <= {*supports.layouts} else [Layout()],
    }
    return usual | phase.traits


def _deal(name: str, traits: dict[str, Sequence[Any]], variants: int) -> list[Fields]:
    columns = []
    for trait, values in traits.items():
        column = [values[turn % len(values)] for turn in range(variants)]
        columns.append([column[at] for at in raw_stream(0, f"{name}/{trait}", variants).argsort()])
    return [dict(zip(traits, row, strict=True)) for row in zip(*columns, strict=True)]


def _as_fields(dealt: Fields, settings: RunSettings) -> Fields:
    fields = dict(dealt)
    head_size, value_size = (head_size_near(settings, size) for size in fields.pop("head_sizes"))
    layouts = dict.fromkeys(("q_layout", "k_layout", "v_layout", "upstream_layout"), fields.pop("storage"))
    return fields | layouts | {"head_size": head_size, "value_size": value_size}
