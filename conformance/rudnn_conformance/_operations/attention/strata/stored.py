"""The strata that anyone's function gets for packed sequences and for a paged cache alike."""

import dataclasses
from collections.abc import Iterator

from hypothesis import strategies as st

from rudnn_conformance._cases.strategies import layouts_of_kind
from rudnn_conformance._operations.attention.strata import hiding, serving, shapes, values
from rudnn_conformance._operations.attention.strata.fields import ALONE, COUNTING, SAME, head_size_near, one
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_conformance.suite import Layout, RunSettings
from rudnn_conformance.suite.strategies import between

_DENSE_FAMILIES = (
    shapes.split_specs,
    shapes.size_specs,
    hiding.causal_specs,
    values.regime_specs,
    shapes.head_and_rank_specs,
    values.statistical_specs,
    serving.serving_specs,
)


def stored_specs(settings: RunSettings, case_type: type, key_rank: int) -> Iterator[StratumSpec]:
    """`key_rank` is that of the tensors which hold K and V. Their first axis is tokens or pages."""
    known = {field.name for field in dataclasses.fields(case_type)}
    for family in _DENSE_FAMILIES:
        # The models take sequences one at a time, which is too slow for more of them than a grid's limit.
        yield from (spec for spec in family(settings) if spec.fields.keys() <= known and "huge" not in spec.needs)
    yield from _length_specs(settings)
    yield from _layout_specs(key_rank)
    varied = {"batch": 3, "causal": st.booleans()}
    yield StratumSpec("the same call twice", varied | {"law": "repeat"}, each_dtype=True)
    yield StratumSpec("two calls interleaved", varied | {"law": "interleave"}, each_dtype=True)


def _length_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    thin = {"head_size": head_size_near(settings, 16), **COUNTING, "key_heads": 1}
    for length in (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 257):
        for causal in (False, True):
            fields = thin | {"batch": 2, "queries": SAME, "keys": length, "causal": causal}
            yield StratumSpec(f"length {length}, causal {causal}", fields, ("causal",) * causal)
    for length in (512, 1025, 4200):
        fields = thin | {"batch": 2, "queries": one(1, 7), "keys": length, "causal": st.booleans(), "group": one(1, 4)}
        yield StratumSpec(f"{length} keys", fields, ("cross",), each_dtype=True)
        needles = fields | ALONE | {"queries": 7, "scores": "needle", "values": "normal"}
        yield StratumSpec(f"needles among {length} keys", needles, ("cross",), each_dtype=True)
    yield StratumSpec("a long prompt", thin | {"batch": 1, "queries": SAME, "keys": between(520, 560), "causal": True})
    for batch in (17, 33, 70, 130):
        fields = thin | {"batch": batch, "queries": between(1, 3), "keys": between(4, 20), "causal": st.booleans()}
        yield StratumSpec(f"{batch} sequences", fields)
    # A server's step often has 256 sequences, so a table or a search over them may end there.
    yield StratumSpec("260 sequences", thin | {"batch": 260, "queries": one(1, 2), "keys": 6, "gradients": ()})


def _layout_specs(key_rank: int) -> Iterator[StratumSpec]:
    apart = {"batch": 2, "key_heads": 2, "group": one(1, 2), "queries": between(3, 12), "keys": between(20, 40)}
    for kind in ("transposed", "sliced", "strided", "broadcast", "misaligned"):
        every = {f"{name}_layout": layouts_of_kind(key_rank, kind) for name in ("q", "k", "v", "upstream")}
        yield StratumSpec(f"all {kind}", apart | every, (kind,), each_dtype=True)
        for field, layouts in every.items():
            needs = (kind, "gradients") if field == "upstream_layout" else (kind,)
            yield StratumSpec(f"{kind} {field.removesuffix('_layout')}", apart | {field: layouts}, needs, count=2)
    yield StratumSpec("strided lengths", apart | {"batch": 3, "small_layout": Layout(step=2)}, ("strided",))
    for name in "qkv":
        fields = apart | {f"{name}_layout": Layout(huge=0), "batch": 5, "queries": 2, "keys": between(3, 7)}
        yield StratumSpec(f"{name} past 2**31", fields, ("huge",))
