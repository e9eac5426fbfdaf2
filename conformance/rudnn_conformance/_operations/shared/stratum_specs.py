"""A stratum written down as data, and the way from there to the `Stratum`s that suit a run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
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
