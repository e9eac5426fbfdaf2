"""A stratum written down as data, and the way from there to the `Stratum`s that suit a run."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.supports import DTYPE_NAMES, Supports
from rudnn_conformance.suite import RunSettings, Stratum

Fields = dict[str, Any]  # of a case, each a value or a strategy
Cases = Callable[..., st.SearchStrategy[Any]]  # takes fields by keyword, and draws the others

_MINOR_SAMPLES = 30


@dataclass(frozen=True)
class StratumSpec:
    """The cases that have these fields, for a subject that declares what they need."""

    name: str
    fields: Fields = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # words of `declarations`
    dtypes: tuple[str, ...] = DTYPE_NAMES
    each_dtype: bool = False  # where time allows, one stratum for each type
    minor: bool = False  # where time is short, the minor specs share one stratum, which samples them
    count: int = 1

    def __or__(self, other: "StratumSpec") -> "StratumSpec":
        """The names, fields and needs of both. As with dicts, the right one's fields win."""
        both = f"{self.name}, {other.name}"
        return replace(self, name=both, fields=self.fields | other.fields, needs=self.needs + other.needs)


def declarations(supports: Supports) -> set[str]:
    """Its features, kinds of layout and flags, and "hiding" if a mask or a bias can hide keys."""
    hiding = "mask" in supports.features or "bias" in supports.features
    flags = {"gradients": supports.gradients, "empty_rows": supports.empty_rows, "hiding": hiding}
    return {*supports.features, *supports.layouts, *(name for name, holds in flags.items() if holds)}


def supported(specs: Iterable[StratumSpec], settings: RunSettings) -> list[StratumSpec]:
    declared = declarations(settings.supports)
    return [spec for spec in specs if declared.issuperset(spec.needs)]


def short_of_time(settings: RunSettings) -> bool:
    return not settings.thorough and settings.profile == "quick"


def strata_of(
    specs: Iterable[StratumSpec], settings: RunSettings, cases: Callable[[StratumSpec], st.SearchStrategy[Any]]
) -> Iterator[Stratum]:
    """`cases` is given each supported spec, cut down to the declared types and with a `dtype` among its fields."""
    minor = []
    hurried = short_of_time(settings)
    for spec in supported(specs, settings):
        dtypes = tuple(dtype for dtype in settings.supports.dtypes if dtype in spec.dtypes)
        groups = [(dtype,) for dtype in dtypes] if spec.each_dtype and not hurried else [dtypes]
        for group in filter(None, groups):
            strategy = cases(replace(spec, dtypes=dtypes, fields={"dtype": st.sampled_from(group)} | spec.fields))
            if spec.minor and hurried:
                minor.append(strategy)
            else:
                name = spec.name if len(groups) == 1 else f"{spec.name}, {group[0]}"
                yield Stratum(name, strategy, spec.count, huge="huge" in spec.needs)
    if minor:
        yield Stratum("a sample of other kinds", st.one_of(minor), _MINOR_SAMPLES)


Factor = Sequence[StratumSpec]  # alternatives, of which each stratum takes one


def crossed(
    settings: RunSettings, cases: Cases, base: StratumSpec, factors: Sequence[Factor], turn: int
) -> Iterator[Stratum]:
    """Strata like `base`, in which any two choices from the factors meet, types included. The seed picks only the data.

    A kernel's special paths open only when several things hold. Which three meet changes with `turn`, so give each
    shape its own.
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
