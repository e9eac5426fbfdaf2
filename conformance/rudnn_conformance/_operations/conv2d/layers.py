"""The convolutions of real networks, scaled down, as other people's kernels are likely to tell them apart."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rudnn_conformance._operations.conv2d.check import DEFAULTS, Conv2dCase
from rudnn_conformance._operations.shared.crossing import crossed
from rudnn_conformance._operations.shared.product_strata import BIASES, passes
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import Layout, RunSettings, Stratum, strategies


class _Layer(NamedTuple):
    channels: int  # this and `filters` are those of one group
    filters: int
    image: tuple[int, int]
    kernel: tuple[int, int]
    stride: int | tuple[int, int] = 1
    padding: int | tuple[int, int] = 0
    dilation: int = 1
    groups: int = 1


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

_NHWC = (0, 2, 3, 1)


def _activations(name: str, layout: Layout, *needs: str, weight: tuple[int, ...] = ()) -> StratumSpec:
    layouts = {"input_layout": layout, "grad_layout": layout, "weight_layout": Layout(order=weight)}
    return StratumSpec(name, layouts, needs)


_LAYOUTS = (
    StratumSpec("contiguous"),
    _activations("all channels last", Layout(order=_NHWC), "strided", weight=_NHWC),
    _activations("images channels last", Layout(order=_NHWC), "strided"),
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
        yield from cross(StratumSpec(name, fields, needs), (sizes, layouts, passes(turn), BIASES), turn)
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
