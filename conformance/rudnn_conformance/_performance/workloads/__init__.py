"""The catalogue: every benchmark with its targets on an H100, and the same kinds of workload at sizes for a CPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, product, zip_longest
from typing import Any, TypeVar

import torch

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.workloads.attention import Attention, Option, Pattern
from rudnn_conformance._performance.workloads.base import COPY, FLEX, PLAIN, SpeedTarget, Workload
from rudnn_conformance._performance.workloads.hopper import Hopper
from rudnn_conformance._performance.workloads.layers import Conv2d, Linear, Softmax
from rudnn_conformance._performance.workloads.peers import SDPA
from rudnn_conformance._performance.workloads.ring import Ring
from rudnn_conformance._performance.workloads.serving import Decode, Merge, Ragged, Varlen

_Item = TypeVar("_Item")
_TOKENS = 16_384
_WIDTH = 2_048  # heads × head size
_EVERY_PEER = (*SDPA, FLEX)
_MASKS: tuple[Pattern, ...] = ("padded", "packed", "window")
_OPTIONS: tuple[Option, ...] = ("softcap", "alibi", "sinks", "dropout")
_DIRECTIONS = (False, True)
_DENSE_SHAPES = (*product((4096, 16_384, 1024), (128, 64), ("causal", "full")), (4001, 128, "causal"))
_latent = partial(Decode, key_heads=1, head_size=576, latent=512, page_size=64, clock="graph")


def benchmarks() -> list[Workload]:
    """The families take turns, each with its most telling workload first, so that a run cut short covers them all."""
    families = (_dense(False), _masked(), _decode(), _dense(True), _biased(), _linear(), _resnet(), _softmax(), _rest())
    return [workload for workload in chain(*zip_longest(*families, _hopper())) if workload]


def tiny_benchmarks() -> list[Workload]:
    """Every family again, small enough for the interpreter. Speed targets mean nothing there, so these have none."""
    attention = partial(Attention, batch=1, heads=2, length=128, head_size=64, window=32)
    decode = partial(Decode, batch=2, length=256, heads=8, key_heads=2, clock="graph")
    either_way: list[Workload] = [
        attention(pattern="causal"),
        attention(option="bias"),
        *(attention(pattern="causal", option=option, length=64) for option in _OPTIONS),
        Varlen(length=128, heads=1, head_size=64),
        Linear(rows=128, in_features=128, out_features=128),
        Conv2d(batch=2, size=8, in_channels=16, out_channels=16, kernel=3),
        Softmax(rows=8, length=1024),
    ]
    return [
        attention(head_size=128),
        *(replace(workload, backward=backward) for workload, backward in product(either_way, _DIRECTIONS)),
        *(attention(pattern=pattern, option="mask") for pattern in _MASKS),
        attention(pattern="packed", option="prepared"),
        decode(),
        decode(page_size=16),
        decode(page_size=16, float8="e4m3"),
        _latent(batch=2, length=128, heads=16),
        Ragged(batch=3, length=128, chunk=40, heads=4, key_heads=2, head_size=64),
        Merge(length=16, heads=2, head_size=64),
        *_rings((2, 8), length=256, heads=1, head_size=64),
        attention(length=16, clock="host"),
    ]


def plan_probes() -> list[Workload]:
    """Workloads that between them get every kind of shipped plan: each kernel, element size and class of head size."""
    probes: list[Workload] = []
    for dtype, head_sizes in ((torch.bfloat16, (64, 128)), (torch.float16, (32, 256)), (torch.float32, (64, 256))):
        probes += [_attention(4096, size, pattern="causal", backward=True, dtype=dtype) for size in head_sizes]
    for dtype in (torch.bfloat16, torch.float32):
        probes += [
            Decode(batch=8, length=8192, dtype=dtype),
            Linear(rows=4096, in_features=4096, out_features=4096, backward=True, dtype=dtype),
            Conv2d(batch=128, size=28, in_channels=128, out_channels=128, kernel=3, backward=True, dtype=dtype),
        ]
    return [
        *probes,
        *(
            _attention(4096, size, Hopper, warp_groups=groups, pattern="window", dtype=torch.float16)
            for size, groups in ((128, 2), (64, 2), (64, 3))
        ),
        _attention(4096, pattern="packed", option="mask", backward=True),
        _attention(4096, option="bias", backward=True),
        Decode(batch=8, length=8192, page_size=16),
        *(Decode(batch=8, length=2048, page_size=16, float8=kind) for kind in ("e4m3", "e5m2")),
        _latent(batch=8, length=2048, heads=128),
        _attention(4096, 512, pattern="causal", backward=True),
        Varlen(length=_TOKENS, heads=16, head_size=128),
        Ring(ranks=2, length=8192, heads=4, head_size=128, backward=True),  # the same kernels, with float32 results
        Linear(rows=8, in_features=4096, out_features=4096),
        *(Softmax(rows=2**27 // length, length=length, backward=True) for length in (4096, 131_072)),
    ]


def matching(patterns: Sequence[str], named: dict[str, _Item]) -> dict[str, _Item]:
    """The items whose name holds any of the patterns, which may have shell wildcards; all of them for no patterns."""
    found: set[str] = set()
    for pattern in patterns:
        if not (names := [name for name in named if fnmatchcase(name, f"*{pattern}*")]):
            example, suites = next(iter(named)), ", ".join(dict.fromkeys(name.split("/")[0] for name in named))
            raise CannotRunError(f"no workload matches {pattern!r}; names look like {example}, and begin with {suites}")
        found.update(names)
    return {name: item for name, item in named.items() if name in found or not patterns}


def by_name(workloads: Iterable[Workload]) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


def _attention(length: int, head_size: int = 128, kind: type[Attention] = Attention, **fields: Any) -> Attention:
    batch, heads = round(_TOKENS / length), _WIDTH // head_size
    return kind(batch=batch, heads=heads, length=length, head_size=head_size, **fields)


def _dense(backward: bool) -> Iterator[Workload]:
    forward_targets = (SpeedTarget(1.25, ("flash",)), SpeedTarget(1, (FLEX,)), SpeedTarget(0.75, ("cudnn",)))
    first_targets = (SpeedTarget(1, ("flash",)),) if backward else forward_targets
    goals = (SpeedTarget(1 if backward else 1.05, _EVERY_PEER),)
    for length, size, pattern in _DENSE_SHAPES:
        yield _attention(length, size, pattern=pattern, backward=backward, first_targets=first_targets, goals=goals)


def _hopper() -> Iterator[Workload]:
    first_targets, goals = (SpeedTarget(0.95, ("cudnn",)), SpeedTarget(1, (PLAIN,))), (SpeedTarget(1.05, _EVERY_PEER),)
    aimed = partial(_attention, kind=Hopper, first_targets=first_targets, goals=goals)
    for length, size, pattern in _DENSE_SHAPES:
        yield aimed(length, size, pattern=pattern, warp_groups=3 if size == 64 else 2)
    yield aimed(4096, 64, pattern="causal", warp_groups=2)
    yield _attention(4096, 128, Hopper, pattern="window", warp_groups=2)


def _masked() -> Iterator[Workload]:
    first_targets, goals = (SpeedTarget(2, SDPA),), (SpeedTarget(4, SDPA), SpeedTarget(1.2, (FLEX,)))
    for length, pattern in product((4096, 16_384), _MASKS):
        yield _attention(length, pattern=pattern, option="mask", first_targets=first_targets, goals=goals)
    yield _attention(4096, pattern="packed", option="prepared")
    yield from (_attention(4096, pattern=pattern, option="mask", backward=True) for pattern in _MASKS)


def _biased() -> Iterator[Workload]:
    first_targets, goals = (SpeedTarget(1, ("efficient",)),), (SpeedTarget(1.5, _EVERY_PEER),)
    for (length, head_size), backward in product(((4096, 128), (1024, 64), (1000, 64)), _DIRECTIONS):
        yield _attention(length, head_size, option="bias", backward=backward, first_targets=first_targets, goals=goals)


def _decode() -> Iterator[Workload]:
    shapes = ((8, 32_768), (64, 4096), (1, 131_072), (8, 8192), (64, 16_384), (1, 32_768), (1, 4096))
    first_targets, goals = (SpeedTarget(0.7, (COPY,)),), (SpeedTarget(0.9, (COPY,)),)
    decode = partial(Decode, clock="graph")
    steps = [decode(batch=batch, length=length, page_size=size) for (batch, length), size in product(shapes, (0, 16))]
    in_float8 = (replace(steps[1], float8=kind) for kind in ("e4m3", "e5m2"))
    for step in (*steps[:2], *in_float8, _latent(batch=64, length=4096, heads=16), *steps[2:]):
        is_large = step.bytes_moved >= 2**28
        yield replace(step, first_targets=first_targets, goals=goals) if is_large else step
    yield _latent(batch=64, length=4096, heads=128)  # its products take longer than its loads


def _beside_torch(workload: Workload, first_ratio: float, goal: SpeedTarget = SpeedTarget(1, ("torch",))) -> Workload:  # noqa: B008
    return replace(workload, first_targets=(SpeedTarget(first_ratio, ("torch",)),), goals=(goal,))


def _linear() -> Iterator[Workload]:
    for rows, out_features in ((4096, 4096), (8192, 14_336)):
        layer = Linear(rows=rows, in_features=4096, out_features=out_features)
        yield from (_beside_torch(layer, 0.85), replace(layer, backward=True))


def _resnet() -> Iterator[Workload]:
    """The 23 distinct convolutions of ResNet-50 v1.5, as (size, in, out, kernel, stride)."""
    layers = []
    for width, size in ((128, 28), (256, 14), (512, 7), (64, 56)):
        layers += [(size, width, width, 3, 1), (size, width, 4 * width, 1, 1), (size, 4 * width, width, 1, 1)]
    for width, size in ((128, 56), (256, 28), (512, 14)):
        layers += [(size, width, width, 3, 2), (size, 2 * width, width, 1, 1), (size, 2 * width, 4 * width, 1, 2)]
    for size, inputs, outputs, kernel, stride in (*layers, (56, 64, 64, 1, 1), (224, 3, 64, 7, 2)):
        layer = Conv2d(batch=128, size=size, in_channels=inputs, out_channels=outputs, kernel=kernel, stride=stride)
        yield _beside_torch(layer, 0.6)
        if size == 28 and inputs <= 256 and outputs <= 512:
            yield replace(layer, backward=True)


def _softmax() -> Iterator[Workload]:
    for length in (4096, 131_072, 1024, 16_384, 65_536):
        rows = Softmax(rows=2**27 // length, length=length)
        yield _beside_torch(rows, 1, SpeedTarget(0.9, (COPY,)))
        if length in (4096, 131_072):
            yield replace(rows, backward=True)


def _rings(sizes: tuple[int, ...], **shape: int) -> list[Workload]:
    """The same sequence on more and more ranks, to show that a rank's memory falls."""
    return [Ring(ranks=ranks, backward=backward, **shape) for backward, ranks in product(_DIRECTIONS, sizes)]  # type: ignore[arg-type]


def _rest() -> Iterator[Workload]:
    yield Attention(batch=1, heads=4, length=128, head_size=64, pattern="causal", clock="host")
    yield from (Varlen(length=_TOKENS, heads=16, head_size=128, backward=backward) for backward in _DIRECTIONS)
    yield Ragged(batch=64, length=4096, chunk=512)
    yield from (_attention(4096, 512, pattern="causal", backward=backward) for backward in _DIRECTIONS)
    yield Merge(length=_TOKENS, heads=16, head_size=128)
    yield from _rings((2, 8), length=_TOKENS, heads=16, head_size=128)
    yield _attention(4096, pattern="window")
    for backward, option in product(_DIRECTIONS, _OPTIONS):
        yield _attention(4096, pattern="causal", option=option, backward=backward)
