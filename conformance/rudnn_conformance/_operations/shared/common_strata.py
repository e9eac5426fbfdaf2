"""Strata, and parts of strata, that several operations have."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases import strategies
from rudnn_conformance._operations.shared.stratum_specs import Cases, Fields
from rudnn_conformance._operations.shared.tensor_calls import CallCase
from rudnn_conformance.suite import Layout, RunSettings, Stratum


def subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """All but the empty one, smallest first."""
    return [chosen for size in range(len(names)) for chosen in itertools.combinations(names, size + 1)]


def any_layout(settings: RunSettings, rank: int) -> st.SearchStrategy[Layout]:
    """Contiguous two times in three, as every tensor of a case draws its own."""
    kinds = st.sampled_from(["contiguous"] * 12 + [kind for kind in settings.supports.layouts if kind != "huge"])
    return kinds.flatmap(lambda kind: strategies.layouts_of_kind(rank, kind))


def layout_strata(
    settings: RunSettings, cases: Cases, ranks: Mapping[str, int], fives: Callable[[str], Fields]
) -> Iterator[Stratum]:
    """Give each tensor, by its field `<name>_layout`, each kind of layout. A rank of 0 stands for no such tensor.

    `fives(name)` gives a small case in which that tensor has five indices or more on every axis. A far stride then
    fits 32 bits, even doubled as rudnn's views pass it, though the last offset does not.
    """
    ranks = {name: rank for name, rank in ranks.items() if rank}
    for kind in settings.supports.layouts[1:]:
        if kind == "huge":
            for name, axis in ((name, axis) for name, rank in ranks.items() for axis in range(rank)):
                far = cases(**fives(name), **{f"{name}_layout": Layout(huge=axis)})
                yield Stratum(f"offsets past 2**31 in {name}, axis {axis}", far, huge=True)
            continue
        # Only with three axes or more can two be swapped while the last keeps its stride.
        names = [name for name, rank in ranks.items() if kind != "transposed" or rank > 2]
        for group in [[name] for name in names] if settings.thorough else [names] * bool(names):
            layouts = {f"{name}_layout": strategies.layouts_of_kind(ranks[name], kind, any_axis=True) for name in group}
            yield Stratum(f"{kind} {', '.join(group)}", cases(**layouts), 4 if settings.thorough else 1)


def by_dtype(
    settings: RunSettings, name: str, cases: st.SearchStrategy[Any], count: int = 1, multiple: int = 2
) -> list[Stratum]:
    """One stratum of `count` cases in any type. A thorough run has one for each type, `multiple` times as large."""
    if not settings.thorough:
        return [Stratum(name, cases, count)]
    typed = {dtype: cases.map(partial(replace, dtype=dtype)) for dtype in settings.supports.dtypes}
    return [Stratum(f"{name}, {dtype}", each, count * multiple) for dtype, each in typed.items()]


def tracked(
    settings: RunSettings, name: str, make: Callable[..., CallCase], gradients: tuple[str, ...]
) -> Iterator[Stratum]:
    """One fixed case in each type, whose error is followed over time."""
    for dtype in settings.supports.dtypes:
        case = make(dtype=dtype, statistical=True, gradients=gradients if settings.supports.gradients else ())
        yield Stratum.fixed(f"{name}, {dtype}", case, tracked=True)
