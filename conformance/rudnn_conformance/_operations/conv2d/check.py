"""One case of conv2d."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.nn import functional

from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT
from rudnn_conformance._judging.call import Call, Mistake
from rudnn_conformance._operations.shared.products import ProductCase, Shapes, check_product, make_call
from rudnn_conformance._operations.shared.tensor_calls import mistaken, rearranged
from rudnn_conformance.suite import Trial
from rudnn_reference.parts import Patches

DEFAULTS: dict[str, Any] = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


@dataclass(frozen=True, kw_only=True)
class Conv2dCase(ProductCase):
    batch: int | None = 1  # None for an input without that axis
    channels: int = 1  # of the input, in each group
    filters: int = 1  # channels of the output, in each group
    image: tuple[int, int] = (1, 1)  # at least; it grows until the kernel fits
    kernel: tuple[int, int] = (1, 1)
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | str = 0
    dilation: int | tuple[int, ...] = 1
    groups: int = 1

    @property
    def options(self) -> dict[str, Any]:
        """Those that differ from torch's defaults: a subject need not accept what it does not declare."""
        return {name: getattr(self, name) for name, default in DEFAULTS.items() if getattr(self, name) != default}

    @property
    def patches(self) -> Patches:
        drawn = Patches.of(self.image, self.kernel, **self.options)
        axes = zip(drawn.image, drawn.padded, drawn.kernel, drawn.dilation, strict=True)
        image = [size + max(0, gap * (taps - 1) + 1 - padded) for size, padded, taps, gap in axes]
        return Patches.of(image, self.kernel, **self.options)

    def traits(self) -> frozenset[str]:
        return super().traits() - {"image"} | self.options.keys()


def check(case: Conv2dCase, trial: Trial) -> None:
    patches, outputs = case.patches, case.groups * case.filters
    batch = () if case.batch is None else (case.batch,)
    images, out = (*batch, case.groups * case.channels, *patches.image), (*batch, outputs, *patches.output)
    shapes = Shapes(images, (outputs, case.channels, *case.kernel), (outputs,), out, channel_axis=-3)
    trial.sends(ranks=case.batch is None, **dict.fromkeys(case.options, True))
    call = make_call(case, trial, shapes, case.options)
    check_product(call, case, trial, partial(_mistakes, case), very_many_rows=(case.batch or 0) >= PAST_GRID_LIMIT)


def _mistakes(case: Conv2dCase, call: Call) -> Iterator[Mistake]:
    (input, weight, *_), patches = call.arguments, case.patches
    (left, right, top, bottom), (high, wide) = patches.margins, patches.output

    def padded(margins: tuple[int, ...], mode: str = "constant") -> Call:
        return mistaken(call, {0: functional.pad(input, margins, mode)}, padding=0)

    if case.kernel != (1, 1):
        sentence = "The kernel is flipped, as in a true convolution; torch's conv2d is a cross-correlation."
        yield sentence, mistaken(call, {1: weight.flip(2, 3)})
        if case.kernel[0] == case.kernel[1]:
            yield "The kernel's height and width are swapped.", mistaken(call, {1: weight.mT})
    if patches.dilation != (1, 1) and case.padding != "same":
        yield "The dilation is ignored.", rearranged(mistaken(call, dilation=1), lambda out: out[..., :high, :wide])
    if case.groups > 1:
        first_group = input[..., : case.channels, :, :].tile(case.groups, 1, 1)
        yield "Every group reads the first group's channels.", mistaken(call, {0: first_group})
        interleaved = input.unflatten(-3, (case.channels, case.groups)).transpose(-3, -4).flatten(-4, -3)
        yield "The groups' channels are read interleaved, not in blocks.", mistaken(call, {0: interleaved})
    if any(patches.margins) and case.batch != 0:
        yield "The padding repeats the edge instead of being zero.", padded(patches.margins, "replicate")
        yield "All padding lies after the image.", padded((0, left + right, 0, top + bottom))
    if patches.before != patches.after:
        sentence = 'The odd pixel of "same" padding lies before the image; torch puts it after.'
        yield sentence, padded((right, left, bottom, top))
