"""Every subject of the study."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial

from rudnn_conformance import _operations
from rudnn_conformance._faults import correct
from rudnn_conformance._faults.mutants import components, kernels, mutation
from rudnn_conformance._faults.specimen import CORRECT, Function, Specimen
from rudnn_conformance._faults.torch_faults import attention, deviation, flash, products, softmax

_SOUND: dict[str, tuple[Function, deviation.Kinds]] = {
    "attention": (flash.attention, attention.KINDS),
    "linear": (products.linear, products.LINEAR_KINDS),
    "conv2d": (products.conv2d, products.CONV2D_KINDS),
    "softmax": (softmax.softmax, softmax.KINDS),
}


def every_specimen() -> Iterator[Specimen]:
    yield from mutation.specimens("component mutation", components.BY_SUITE)
    yield from mutation.specimens("kernel mutation", kernels.BY_SUITE)
    for operation, (function, kinds) in _SOUND.items():
        suite = _operations.operation(operation).name
        yield from deviation.specimens(suite, function, kinds)
        sound = (f"the faults' {operation}, with no fault", partial(function, None, {}), "strict")
        for name, subject, precision in (sound, *correct.FUNCTIONS[operation]):
            yield Specimen(name, CORRECT, suite, precision, partial(nullcontext, subject))


@cache
def by_name() -> dict[str, Specimen]:
    return {specimen.name: specimen for specimen in every_specimen()}


def select(words: Sequence[str]) -> list[Specimen]:
    """Those with one of the words in their name, kind or suite; all for no words."""

    def matches(word: str, specimen: Specimen) -> bool:
        return any(word.lower() in text.lower() for text in (specimen.name, specimen.kind, specimen.suite))

    known = by_name().values()
    for word in words:
        if not any(matches(word, specimen) for specimen in known):
            raise ValueError(f"no subject has {word!r} in its name, kind or suite; --list shows them all")
    return [specimen for specimen in known if not words or any(matches(word, specimen) for word in words)]
