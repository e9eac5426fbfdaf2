"""Strategies that every suite shares.

Cases are drawn uniformly: each entry of a `sampled_from` and each branch of a `one_of` is equally likely.
They shrink towards the first entry, so the plainest comes first.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from hypothesis import strategies as st

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.layout import CONTIGUOUS, Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import LAYOUTS

AnyCase = TypeVar("AnyCase", bound=Case)

TILES = (16, 32, 64, 128)
GRID_LIMIT = 65_535  # of a CUDA grid's second and third axes
PAST_GRID_LIMIT = GRID_LIMIT + 2

seeds = st.integers(0, 2**16 - 1)


def cases(case_type: type[AnyCase], settings: RunSettings, /, **fields: Any) -> st.SearchStrategy[AnyCase]:
    """Cases in which each of `fields` is fixed, or drawn if it is a strategy. The others keep their defaults.

    The seed is drawn too, and so is the dtype, from those that the subject declares, unless `fields` names them.
    """
    fields = {"seed": seeds, "dtype": st.sampled_from(settings.supports.dtypes)} | fields
    known = {field.name: field for field in dataclasses.fields(case_type)}
    for name in fields:
        if name not in known:
            raise TypeError(f"{case_type.__name__} has no field {name!r}; its fields are {', '.join(known)}")
    for name, field in known.items():
        # Hypothesis would draw it from its annotation: for a length, any integer at all.
        if name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise TypeError(f"the field {name!r} of {case_type.__name__} has no default, so give it a value")
    drawn = {name: value if isinstance(value, st.SearchStrategy) else st.just(value) for name, value in fields.items()}
    return st.builds(case_type, **drawn)


def between(low: int, high: int) -> st.SearchStrategy[int]:
    """Integers from `low` to `high`, both included. They shrink towards `low`."""
    if low > high:
        raise ValueError(f"there is no integer from {low} up to {high}")
    # Older Hypothesis draws `st.integers(low, high)` from bytes correctly only for low = 0.
    return st.integers(0, high - low).map(lambda above: low + above)


def lengths(low: int, high: int, tiles: Sequence[int] = TILES) -> st.SearchStrategy[int]:
    """Lengths from `low` to `high`: half of them at a tile's edge, the rest anywhere."""
    edges = {tile * count + nudge for tile in tiles for count in (1, 2, 3, 5) for nudge in (-1, 0, 1)}
    at_edges = sorted(length for length in edges | {low, 1, 2, 3, high} if low <= length <= high)
    return st.one_of(between(low, high), st.sampled_from(at_edges))


def plans(**choices: Sequence[int]) -> st.SearchStrategy[tuple[tuple[str, int], ...]]:
    """A value for `Case.plan`, with each named plan field forced to one of its choices."""
    return st.tuples(*(st.tuples(st.just(name), st.sampled_from(values)) for name, values in choices.items()))


def layouts(rank: int, kinds: Iterable[str]) -> st.SearchStrategy[Layout]:
    """Layouts of a tensor with `rank` axes, of any of the named kinds: usually `settings.supports.layouts`.

    A kind that needs more axes gives a contiguous tensor. "huge" is left out, as it belongs in a stratum of its own.
    """
    return st.one_of([layouts_of_kind(rank, kind) for kind in kinds if kind != "huge"] or [st.just(CONTIGUOUS)])


def layouts_of_kind(rank: int, kind: str, *, any_axis: bool = False) -> st.SearchStrategy[Layout]:
    """Only "strided" gives the last axis a stride other than 1. With `any_axis`, so may "broadcast" and "huge"."""
    if kind not in LAYOUTS:
        raise ValueError(f"there is no kind of layout named {kind!r}; accepted are {', '.join(LAYOUTS)}")
    outer, last = list(range(rank - 1)), rank - 1
    axes = range(rank) if any_axis else outer
    if kind == "misaligned":
        return st.builds(Layout, offset=between(1, 3))
    if kind == "sliced" and rank > 0:
        return st.builds(Layout, gaps=st.tuples(*[st.sampled_from((1, 0, 2))] * last, st.sampled_from((16, 1, 3, 8))))
    if kind == "strided" and rank > 0:
        innermost = [Layout(order=(*(axis for axis in range(rank) if axis != inner), inner)) for inner in outer[::-1]]
        return st.sampled_from([Layout(step=2), *innermost, Layout(step=3)])
    if kind == "transposed" and rank > 2:
        swaps = [(first, second) for second in outer[::-1] for first in outer[:second][::-1]]
        orders = [tuple({one: two, two: one}.get(axis, axis) for axis in range(rank)) for one, two in swaps]
        return st.builds(Layout, order=st.sampled_from(orders))
    if kind == "broadcast" and axes:
        return st.builds(Layout, repeated=st.sampled_from(axes))
    if kind == "huge" and axes:
        return st.builds(Layout, huge=st.sampled_from(axes))
    return st.just(CONTIGUOUS)
