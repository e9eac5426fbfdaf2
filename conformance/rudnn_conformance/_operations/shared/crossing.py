"""Cross one shape with types, layouts and options: a kernel's special paths open only when several things hold."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from hypothesis import strategies as st

from rudnn_conformance._cases import strategies
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._operations.shared.drawing import Fields


class Choice(NamedTuple):
    name: str
    fields: Fields
    needs: tuple[str, ...] = ()  # features, kinds of layout or "gradients", which the subject must declare


Factor = Sequence[Choice]


def declared(settings: RunSettings, choices: Factor) -> list[Choice]:
    supports = settings.supports
    known = {*supports.features, *supports.layouts, *["gradients"] * supports.gradients}
    return [choice for choice in choices if known.issuperset(choice.needs)]


def crossed(
    settings: RunSettings, name: str, make: Callable[..., Case], factors: Sequence[Factor], turn: int
) -> Iterator[Stratum]:
    """Strata in which any two choices meet, types included. The seed picks only their data.

    Which three meet changes with `turn`, so give each shape its own.
    """
    types = [Choice(dtype, {"dtype": dtype}) for dtype in settings.supports.dtypes]
    usable = [*(declared(settings, factor) for factor in factors), types]
    for row in pairwise_rows(tuple(map(len, usable))):
        shifted = (index + turn // (place + 1) for place, index in enumerate(row))
        chosen = [factor[index % len(factor)] for factor, index in zip(usable, shifted, strict=True)]
        fields = {field: value for choice in chosen for field, value in choice.fields.items()}
        title = ", ".join([name, *(choice.name for choice in chosen)])
        yield Stratum(title, st.builds(partial(make, **fields), seed=strategies.seeds))


@cache
def pairwise_rows(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Few rows of indices below `sizes`, in which each two columns take every pair of values. Chosen greedily."""
    rows = list(itertools.product(*map(range, sizes)))
    pairs, triples = ({row: set(itertools.combinations(enumerate(row), count)) for row in rows} for count in (2, 3))
    open_pairs, open_triples = set().union(*pairs.values()), set().union(*triples.values())
    chosen = []
    while open_pairs:
        best = max(rows, key=lambda row: (len(pairs[row] & open_pairs), len(triples[row] & open_triples)))
        open_pairs -= pairs[best]
        open_triples -= triples[best]
        chosen.append(best)
    return chosen
