"""The strata of ring attention. They aim between the ranks: the dense form's strata cover one rank's own attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product

from hypothesis import strategies as st

from rudnn_conformance._cases.strategies import layouts_of_kind
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._operations.attention.ring.case import RingCase
from rudnn_conformance._operations.attention.strata import fitting
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled
from rudnn_conformance._operations.attention.strata.declared import among, only_declared
from rudnn_conformance._operations.attention.strata.fields import (
    ALONE,
    COUNTING,
    HALF_TYPES,
    SAME,
    head_size_near,
    one,
)
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec, short_of_time
from rudnn_conformance.suite import Layout, RunSettings, Stratum
from rudnn_conformance.suite.strategies import between

FEATURES = ("causal", "scale", "gqa", "cross", "value_size", "softcap", "lse")
_OPERANDS = ("q", "k", "v", "upstream")
_ZIGZAG: Fields = {"causal": True, "split": "zigzag"}
_CONTIGUOUS: Fields = {"causal": True, "split": "contiguous"}
_MASKINGS = {"not causal": {}, "zigzag": _ZIGZAG, "contiguous": _CONTIGUOUS}
_ANY_MASKING: Fields = {"causal": st.booleans(), "split": one("zigzag", "contiguous")}
_STATISTICS: Fields = {"statistical": True, "scores": "gentle"}
# With offsets the weights' rounding averages out, and what remains is that of the sums kept from step to step.
_OFFSETS: Fields = {"values": "offset", "upstream": "offset"}


def strata(settings: RunSettings) -> Iterator[Stratum]:
    if settings.foreign:
        fitting.require_sendable(settings.supports, FEATURES, "ring attention")
        if {"causal", "cross"} <= {*settings.supports.always}:
            raise ValueError("always got 'causal' and 'cross', but a causal ring has as many queries as keys")
        settings = among(FEATURES, settings)
        return attention_strata(_specs(settings), settings, RingCase, partial(_declared, supports=settings.supports))
    settings = replace(settings, supports=Supports(features=FEATURES, tf32=settings.supports.tf32))
    specs = chain(_own_specs(), () if short_of_time(settings) else _sampled(_specs(settings)))
    return attention_strata(specs, settings, RingCase, _valid)


def _valid(case: RingCase) -> RingCase:
    return settled(replace(case, queries=case.keys) if case.causal else replace(case, split="contiguous"))


def _declared(case: RingCase, supports: Supports) -> RingCase:
    """Zigzag, anyone's function gets two chunks of the same length."""
    case = fitting.with_whole_lengths(only_declared(case, supports), supports)
    case = fitting.with_unequal_lengths(fitting.with_constant_features(case, supports), supports)
    if "cross" in supports.always:
        case = replace(case, causal=False)
    if case.causal and case.split == "zigzag":
        case = replace(case, keys=fitting.rounded_up(case.keys, 2 * supports.length_multiple))
    return _valid(case if "cross" in supports.features else replace(case, queries=case.keys))


def _sampled(specs: Iterator[StratumSpec]) -> Iterator[StratumSpec]:
    """For rudnn's own kernels. The work of a ring grows with the square of its ranks."""
    for spec in specs:
        if isinstance(ranks := spec.fields["ranks"], st.SearchStrategy) or ranks <= 4:
            yield replace(spec, each_dtype=False)


def _own_specs() -> Iterator[StratumSpec]:
    small = ALONE | {"ranks": 2, "head_size": 16, "keys": between(3, 12), "queries": between(3, 12), "plan": ()}
    odd = {"keys": one(5, 7, 9), "lse": "differentiated", "subgroup": True}
    yield StratumSpec("three ranks, zigzag, with an odd length", small | COUNTING | _ZIGZAG | odd | {"ranks": 3})
    capped = {"ranks": 3, "softcap": 1.0, "scale": 0.6, "gradients": one(("k",), ("q", "v"))}
    yield StratumSpec("three ranks, contiguous, with some gradients", small | _CONTIGUOUS | capped)
    layouts = {f"{name}_layout": layouts_of_kind(4, "transposed") for name in _OPERANDS}
    yield StratumSpec("grouped heads, not causal", small | layouts | {"group": 2, "value_size": 24, "lse": "returned"})
    far = {"ranks": 4, "scores": one("cliff", "levels", "powers"), "keys": 2, "scale": 1.0, "gradients": ()}
    yield StratumSpec("ranks whose scores are far apart", small | _ANY_MASKING | far | {"lse": "returned"})
    plan = (("rows", 16), ("cols", 16), ("splits", 2))
    yield StratumSpec("split keys within a step", small | _ZIGZAG | {"keys": 34, "plan": plan, "gradients": ()})
    sample = _STATISTICS | {"ranks": 6, "keys": 32, "queries": 32, "gradients": ("v",)} | _OFFSETS
    yield StratumSpec("statistics over six ranks", small | sample, dtypes=HALF_TYPES)
    nothing = {"keys": one(0, 1), "queries": one(0, 2), "causal": st.booleans(), "split": "zigzag"}
    yield StratumSpec("one token or none", small | nothing | {"lse": "differentiated alone"}, count=2)


def _specs(settings: RunSettings) -> Iterator[StratumSpec]:
    usual = {"head_size": head_size_near(settings, 16), "keys": between(4, 20), "queries": SAME, "ranks": 2}
    usual |= {"lse": one("", "returned")}
    for family in (_ring_specs, _argument_specs, _value_specs):
        for spec in family(settings):
            needs = spec.needs + ("causal",) * (spec.fields.get("causal") is True)
            yield replace(spec, fields=usual | spec.fields, needs=needs)


def _ring_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """With 2 ranks the next is also the previous, and with 3 each is a neighbour of the others."""
    for ranks, (name, masking) in product((1, 2, 3, 4, 5), _MASKINGS.items()):
        fields = ALONE | COUNTING | masking | {"ranks": ranks, "keys": between(3, 8)}
        yield StratumSpec(f"a ring of {ranks}, {name}", fields)
    for name, masking in _MASKINGS.items():
        counting = ALONE | COUNTING | masking
        yield StratumSpec(f"a subgroup, {name}", counting | {"ranks": 3, "subgroup": True, "keys": between(3, 8)})
        yield StratumSpec(f"the fewest tokens, {name}", counting | {"ranks": 3, "keys": 1})
        yield StratumSpec(f"chunks at a tile's edge, {name}", counting | {"keys": one(126, 128, 130)})


def _argument_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """A ring has other code for each masking, and for the keys of its own, an earlier and a later rank."""
    apart = {"batch": 2, "key_heads": 2}
    capped = StratumSpec("a softcap", {"softcap": 1.0, "scores": "peaked"}, ("softcap",))
    scaled = StratumSpec("a scale", {"scale": one(0.6, 0.05)}, ("scale",))
    arguments = [
        StratumSpec("items and grouped heads", apart | {"group": one(2, 3)}),
        StratumSpec("the LSE", {"lse": "returned"}, ("lse",), each_dtype=True),
        *(scaled, capped, scaled | capped),
        StratumSpec("wider values", {"value_size": head_size_near(settings, 32)}, ("value_size",)),
    ]
    for gradients in (("q",), ("k", "v")):
        name = f"gradients of {' and '.join(gradients)} alone"
        arguments.append(StratumSpec(name, {"gradients": gradients}, ("gradients",)))
    for kind in ("transposed", "sliced", "strided", "broadcast", "misaligned"):
        layouts = {f"{name}_layout": layouts_of_kind(4, kind) for name in _OPERANDS}
        arguments.append(StratumSpec(f"all {kind}", apart | layouts, (kind,)))
    for spec, (name, masking) in product(arguments, _MASKINGS.items()):
        yield spec | StratumSpec(name, masking | {"ranks": 3, "keys": between(4, 10)})
    yield StratumSpec("fewer queries than keys", {"queries": between(1, 3)}, ("cross",))
    yield StratumSpec("more queries than keys", {"queries": between(21, 40)}, ("cross",))
    for size in sorted({head_size_near(settings, wanted) for wanted in (24, 64, 128)}):
        yield StratumSpec(f"head size {size}", _ANY_MASKING | {"head_size": size})
    yield StratumSpec("k past 2**31", {"k_layout": Layout(huge=0), "batch": 2, "key_heads": 1, "keys": 4}, ("huge",))


def _value_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    for scores in ("sink", "all negative", "levels", "rising", "cliff", "needle"):
        yield StratumSpec(f"scores: {scores}", ALONE | _ANY_MASKING | {"scores": scores, "ranks": 3}, count=2)
    powers = {"scores": "powers", "ranks": 4, "keys": 2, "scale": 1.0}
    yield StratumSpec("scores past any sentinel", _ANY_MASKING | powers, ("scale",))
    largest = ALONE | {"scores": "flat", "values": "largest", "ranks": 3, "gradients": ()}
    yield StratumSpec("sums past the type's range", largest, each_dtype=True)
    sample = ALONE | _STATISTICS | {"ranks": 8, "keys": 64}
    for name, fields in (
        ("the output and dV", _OFFSETS),
        ("dQ and dK", {"values": "echo", "upstream": "echo"}),
    ):
        yield StratumSpec(f"statistics of {name} over 8 ranks", sample | fields, dtypes=HALF_TYPES, each_dtype=True)
