"""The softmaxes of real models, scaled down, as other people's kernels are likely to tell them apart."""

from collections.abc import Iterator
from functools import partial

from rudnn_conformance._operations.shared.crossing import Factor, crossed
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec, supported
from rudnn_conformance._operations.softmax.check import SoftmaxCase
from rudnn_conformance.suite import Layout, RunSettings, Stratum, strategies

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
