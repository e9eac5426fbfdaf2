"""The linear layers of real models, scaled down, as other people's kernels are likely to tell them apart."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from hypothesis.strategies import SearchStrategy

from rudnn_conformance._operations.linear.check import LinearCase
from rudnn_conformance._operations.shared.crossing import crossed
from rudnn_conformance._operations.shared.product_strata import BIASES, passes
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_conformance.suite import Layout, RunSettings, Stratum, strategies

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

_COLUMN_MAJOR, _SLICED, _MISALIGNED = Layout(order=(1, 0)), Layout(gaps=(0, 64)), Layout(offset=1)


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
    cross, bias = partial(crossed, settings, partial(_cases, settings)), "bias" in settings.supports.features
    for turn, (name, shapes) in enumerate(_LAYERS.items()):
        sizes = _sizes(shapes)
        inputs, weights = (*_INPUTS, _RARER_INPUTS[turn % 3]), (*_WEIGHTS, _RARER_WEIGHTS[turn % 2])
        yield from cross(StratumSpec(name), (sizes, inputs, weights, passes(turn), BIASES), turn)
        yield from cross(StratumSpec(f"{name} again", {"again": True, "bias": bias}), [[sizes[turn % 3]]], turn)
    yield from cross(StratumSpec("large layer", {"bias": bias}), (_sizes(_LARGE), _WEIGHTS, passes(0)[:2]), 0)


def _sizes(shapes: tuple[tuple[int, int, int], ...]) -> list[StratumSpec]:
    return [StratumSpec(" × ".join(map(str, shape)), {"shape": shape}) for shape in shapes]


def _cases(settings: RunSettings, shape: tuple[int, ...], batched: bool = False, **fields: Any) -> SearchStrategy[Any]:
    rows, depth, cols = shape
    batch = next((size for size in (2, 3) if rows % size == 0), 1)
    leading = (batch, rows // batch) if batched else (rows,)
    return strategies.cases(LinearCase, settings, rows=leading, depth=depth, cols=cols, regime="integers", **fields)
