"""From the specs of attention's strata to strategies: draw what a spec leaves open, and make a valid case of it."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases import strategies
from rudnn_conformance._cases.supports import DEFAULT_FEATURES, Supports
from rudnn_conformance._operations.attention.cases import AttentionCase
from rudnn_conformance._operations.attention.strata.fields import EVERY_GRADIENT, SAME, head_size_near, one
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec, strata_of
from rudnn_conformance.suite import RunSettings, Stratum

_SIZES = ("batch", "key_heads", "group", "queries", "keys")
_MOST_SMALL_TILES = 24  # in a case with a forced plan: the interpreter's time goes by the tile

# An even draw from here is all but never small, yet shrinks to 0. So a spec's field holds in every drawn case, and
# still gives way to the plainest value when a failure does not need it.
_GRIP = st.integers(0, 2**40 - 1)
_SMALL_TILES = {"rows": (16, 32), "cols": (16, 32), "descriptors": (0, 1)}
_SMALL_PLANS = strategies.plans(**_SMALL_TILES, splits=(1, 1, 2, 3), pack_heads=(0, 1), pack_mask=(0, 1), stages=(2,))
_PLANS = st.one_of(st.just(()), _SMALL_PLANS)  # () is the plan that is shipped


def attention_strata(
    specs: Iterable[StratumSpec], settings: RunSettings, case_type: type, settle: Callable[[Any], Any]
) -> Iterator[Stratum]:
    """`settle` makes any mix of fields into a valid case."""
    usual = _usual_fields(settings)

    def cases(spec: StratumSpec) -> st.SearchStrategy[Any]:
        plainest = {"dtype": spec.dtypes[0], "head_size": head_size_near(settings, 16)}
        return _cases(case_type, usual | spec.fields, plainest).map(settle)

    return strata_of(specs, settings, cases)


def _usual_fields(settings: RunSettings) -> Fields:
    """What a spec leaves open is drawn so as never to hide its fault."""
    sizes = settings.supports.head_sizes or (16, 8, 32, 64)
    fields = {
        "seed": strategies.seeds,
        "batch": one(1, 2) if settings.thorough else 1,
        "key_heads": one(1, 2),
        "queries": strategies.lengths(3, 40),
        "keys": strategies.lengths(3, 70 if settings.thorough else 40),
        "head_size": one(*sizes[:4]),
        "scores": "channels",
        "gradients": EVERY_GRADIENT,
    }
    return fields | {"plan": _PLANS} if settings.forces_plans else fields


@st.composite
def _cases(draw: st.DrawFn, case_type: type, wanted: Fields, plainest: Fields) -> Any:
    fields = {field.name: field.default for field in dataclasses.fields(case_type)} | plainest
    for name, given in wanted.items():
        value, grip = draw(given) if isinstance(given, st.SearchStrategy) else given, draw(_GRIP)
        if name in _SIZES and value is not SAME:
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
    inputs = {"q": True, "k": True, "v": True, "bias": learned, "sinks": case.sinks}
    # Recomputed scores of this size may differ from the forward pass's by more than 1, so any gradient can result.
    steep = case.scores in ("powers", "far powers", "huge")
    steep |= case.scores == "in the thousands" and case.dtype != "float32"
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
    everything = Supports(features=(*DEFAULT_FEATURES, "dropout"), tf32=settings.supports.tf32)
    return replace(settings, supports=everything) if settings.sends_extras else settings
