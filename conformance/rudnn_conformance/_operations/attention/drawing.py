"""From a kind of case to a strategy: pin what the kind is about, draw the rest, and keep to what is supported."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases import strategies
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._cases.supports import DTYPE_NAMES, FEATURES, Supports
from rudnn_conformance._operations.attention.cases import AttentionCase

SIZES = ("batch", "key_heads", "group", "queries", "keys")
EVERY_GRADIENT = ("q", "k", "v", "bias", "sinks")
SAME = "as many as the keys"  # a pin for `queries`
_MINOR_SAMPLES = 30
_MOST_SMALL_TILES = 24  # in a case with a forced plan: the interpreter's time goes by the tile

# A draw from here is all but never small, yet shrinks to 0. So a pin holds in every run, and still gives way
# to the plainest value when a failure does not need it.
_GRIP = st.integers(0, 2**40 - 1)
_PLANS = st.one_of(
    st.just(()),  # the plan that is shipped
    strategies.plans(
        rows=(16, 32),
        cols=(16, 32),
        descriptors=(0, 1),
        splits=(1, 1, 2, 3),
        pack_heads=(0, 1),
        pack_mask=(0, 1),
        stages=(2,),
    ),
)


def one(*choices: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(choices)


@dataclass(frozen=True)
class Kind:
    """`pins` gives case fields a value or a strategy. `needs` are words of `Supports`: features, layouts and flags."""

    name: str
    pins: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = DTYPE_NAMES
    each_dtype: bool = False  # where time allows, one case of each type
    minor: bool = False  # where time is short, only a sample of the minor kinds runs
    count: int = 1


def short_of_time(settings: RunSettings) -> bool:
    """rudnn's own kernels are interpreted, or compiled anew for most cases. Either costs far more than a torch call."""
    return not settings.foreign and settings.profile == "quick"


def strata_of(
    kinds: Iterable[Kind], settings: RunSettings, case_type: type, settle: Callable[[Any], Any]
) -> Iterator[Stratum]:
    """`settle` makes any mix of fields into a valid case."""
    supports, minor = settings.supports, []
    declared = {*supports.features, *supports.layouts} | {
        flag for flag in ("gradients", "empty_rows") if vars(supports)[flag]
    }
    if {"mask", "bias"} & declared:
        declared.add("hiding")
    usual = _usual_pins(settings)
    for kind in kinds:
        dtypes = [dtype for dtype in supports.dtypes if dtype in kind.dtypes]
        if not dtypes or not declared.issuperset(kind.needs):
            continue
        sampled = kind.minor and short_of_time(settings)
        groups = [[dtype] for dtype in dtypes] if kind.each_dtype and not short_of_time(settings) else [dtypes]
        for group in groups:
            pins = usual | {"dtype": one(*group)} | dict(kind.pins)
            plainest = {"dtype": dtypes[0], "head_size": plainest_head_size(supports)}
            cases = _cases(case_type, pins, plainest).map(settle)
            if sampled:
                minor.append(cases)
            else:
                name = kind.name if len(groups) == 1 else f"{kind.name}, {group[0]}"
                yield Stratum(name, cases, kind.count, huge="huge" in kind.needs)
    if minor:
        yield Stratum("a sample of other kinds", st.one_of(minor), _MINOR_SAMPLES)


def plainest_head_size(supports: Supports, near: int = 16) -> int:
    return min(supports.head_sizes or (near,), key=lambda size: abs(size - near))


def _usual_pins(settings: RunSettings) -> dict[str, Any]:
    """What a kind leaves open is drawn so as never to hide its fault."""
    sizes = settings.supports.head_sizes or (16, 8, 32, 64)
    pins = {
        "seed": strategies.seeds,
        "batch": one(1, 2) if settings.foreign else 1,
        "key_heads": one(1, 2),
        "queries": strategies.lengths(3, 40),
        "keys": strategies.lengths(3, 70 if settings.foreign else 40),
        "head_size": one(*sizes[:4]),
        "scores": "channels",
        "gradients": EVERY_GRADIENT,
    }
    return pins if settings.foreign else pins | {"plan": _PLANS}


@st.composite
def _cases(draw: st.DrawFn, case_type: type, pins: dict[str, Any], plainest: dict[str, Any]) -> Any:
    fields = {field.name: field.default for field in dataclasses.fields(case_type)} | plainest
    for name, pin in pins.items():
        value, grip = draw(pin) if isinstance(pin, st.SearchStrategy) else pin, draw(_GRIP)
        if name in SIZES and value is not SAME:
            fields[name] = min(value, 1 + grip)
        elif grip:
            fields[name] = value
    if fields.get("queries") is SAME:
        fields["queries"] = fields["keys"]
    return case_type(**fields)


def settled(case: AttentionCase) -> Any:
    """Drop the fields that have no effect, and the pairings whose bound would be too wide to prove anything."""
    if not case.mask:
        case = replace(case, mask_as="boolean", empty_rows=False)
    # A bias that only hides needs no gradient, and many functions take another path when it does not.
    learned = case.bias not in ("", "depths")
    inputs = {"q": True, "k": True, "v": True, "bias": learned, "sinks": getattr(case, "sinks", "")}
    # Recomputed scores of this size may differ from the forward pass's by more than 1, so any gradient can result.
    steep = case.scores in ("powers", "far powers", "huge") or (
        case.scores == "in the thousands" and case.dtype != "float32"
    )
    changes: dict[str, Any] = {
        "gradients": tuple(name for name in case.gradients if inputs[name] and not steep),
        "float32_bias": case.float32_bias and case.has_bias and case.dtype != "float32",
        "value_size": None if case.value_size == case.head_size else case.value_size,
        "loud": case.loud and case.mask_as in ("boolean", "-inf"),
        "plan": case.plan if _tile_count(case) <= _MOST_SMALL_TILES else (),
    }
    # A huge bias may or may not swallow a score. Only the lowest float32 and bfloat16 are sure to.
    if case.has_deep_rows and (case.mask_as != "lowest" or case.dtype == "float16" or case.bias == "depths"):
        changes["scores"] = "flat"
    if case.scores == "needle" and case.scale is not None and case.scale <= 0:
        changes["scores"] = "channels"
    if not case.mask and not case.bias:
        changes |= {"mask_axes": AttentionCase.mask_axes, "mask_layout": AttentionCase.mask_layout}
    if not changes["gradients"]:
        changes |= {"upstream": "normal", "upstream_layout": AttentionCase.upstream_layout}
    return replace(case, **changes)


def _tile_count(case: AttentionCase) -> int:
    plan = dict(case.plan)
    tiles = (math.ceil(size / plan.get(side, math.inf)) for size, side in ((case.queries, "rows"), (case.keys, "cols")))
    return case.batch * case.heads * math.prod(tiles)


def with_all_features(settings: RunSettings) -> RunSettings:
    """Dropout is not among the default features, but rudnn's own kernels have it."""
    return (
        settings
        if settings.foreign
        else replace(settings, supports=Supports(features=FEATURES, tf32=settings.supports.tf32))
    )
