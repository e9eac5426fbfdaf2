"""Cross one shape with types, layouts and options: a kernel's special paths open only when several things hold."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import cache, reduce

from rudnn_conformance._operations.shared.stratum_specs import Cases, StratumSpec, strata_of, supported
from rudnn_conformance.suite import RunSettings, Stratum

Factor = Sequence[StratumSpec]  # alternatives, of which each stratum takes one


def crossed(
    settings: RunSettings, cases: Cases, base: StratumSpec, factors: Sequence[Factor], turn: int
) -> Iterator[Stratum]:
    """Strata like `base`, in which any two choices from the factors meet, types included. The seed picks only the data.

    Which three meet changes with `turn`, so give each shape its own.
    """
    types = [StratumSpec(dtype, {"dtype": dtype}) for dtype in settings.supports.dtypes]
    usable = [*(supported(factor, settings) for factor in factors), types]
    specs = []
    for row in pairwise_rows(tuple(map(len, usable))):
        shifted = (index + turn // (place + 1) for place, index in enumerate(row))
        chosen = (factor[index % len(factor)] for factor, index in zip(usable, shifted, strict=True))
        specs.append(reduce(operator.or_, chosen, base))
    return strata_of(specs, settings, lambda spec: cases(**spec.fields))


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
