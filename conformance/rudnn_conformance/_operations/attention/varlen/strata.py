"""The strata for anyone's function on packed sequences. They hold valid input only."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product

from hypothesis import strategies as st

from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._operations.attention.cases import VarlenCase
from rudnn_conformance._operations.attention.strata import fitting
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled
from rudnn_conformance._operations.attention.strata.declared import among, only_declared
from rudnn_conformance._operations.attention.strata.fields import COUNTING, EVERY_SERVED, SAME, head_size_near, one
from rudnn_conformance._operations.attention.strata.stored import stored_specs
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_conformance.suite import RunSettings, Stratum
from rudnn_conformance.suite.strategies import between

_SERVING = ("window", "softcap", "alibi", "sinks", "lse")
FEATURES = ("causal", "scale", "dropout", "gqa", "cross", "value_size", "empty", *_SERVING)


def foreign_strata(settings: RunSettings) -> Iterator[Stratum]:
    fitting.require_sendable(settings.supports, FEATURES, "attention on packed sequences")
    settings = among(FEATURES, settings)
    specs = map(_self_attention_if_square, chain(_packing_specs(settings), stored_specs(settings, VarlenCase, 3)))
    return attention_strata(specs, settings, VarlenCase, partial(_valid, supports=settings.supports))


def _self_attention_if_square(spec: StratumSpec) -> StratumSpec:
    return replace(spec, fields={"sequences": "same"} | spec.fields) if spec.fields.get("queries") is SAME else spec


def _valid(case: VarlenCase, supports: Supports) -> VarlenCase:
    case = fitting.with_whole_lengths(only_declared(case, supports), supports, vary=True)
    case = fitting.with_constant_features(case, supports)
    case = replace(case, align=supports.align if case.causal or case.window or case.alibi else "upper_left", loud=False)
    if "cross" not in supports.features or (case.batch == 1 and case.sequences == "reversed"):
        case = replace(case, sequences="same")
    may_lack_keys = case.lengths in ("some zero", "equal on average")
    may_hide_rows = case.window or (case.causal and case.align == "lower_right") or may_lack_keys
    if may_hide_rows and not supports.empty_rows and case.sequences != "same":
        case = replace(case, sequences="longer keys")
    if case.sequences in ("same", "reversed"):
        case = replace(case, queries=case.keys)
    if "cross" in supports.always and case.sequences in ("same", "reversed"):
        case = replace(case, sequences="longer keys")
    if "cross" in supports.always and case.sequences == "longer keys":
        case = replace(case, keys=max(case.queries, case.keys))
    return settled(fitting.with_unequal_lengths(case, supports))


def _packing_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """Where one sequence ends and the next begins."""
    sized = COUNTING | {"batch": 4, "key_heads": 1, "group": one(1, 2), "head_size": head_size_near(settings, 16)}
    sized |= {"queries": between(34, 70), "keys": between(71, 140), "lse": one("", "returned")}
    for sequences, lengths, causal in product(
        ("same", "longer keys", "ragged"), ("", "equal", "at edges", "mostly one", "some zero"), (False, True)
    ):
        fields = sized | {"sequences": sequences, "lengths": lengths, "causal": causal}
        fields |= {"batch": 8, "queries": between(17, 33), "keys": between(34, 50)} if lengths == "some zero" else {}
        needs = ("cross",) * (sequences != "same") + ("empty",) * (lengths == "some zero") + ("causal",) * causal
        yield StratumSpec(f"sequences: {sequences}, lengths: {lengths or 'any'}, causal {causal}", fields, needs)
    served = {"window": one(None, (9, 0)), "alibi": one("", "bh"), "sinks": one("", "heavy"), "softcap": one(None, 1.0)}
    varied = sized | served | {"causal": st.booleans(), "keys": between(35, 70)}
    yield StratumSpec("decoding beside prompts", varied | {"lengths": "mostly one", "batch": 6}, each_dtype=True)
    decoding = varied | {"queries": 1, "group": one(4, 2), "key_heads": 2, "gradients": ()}
    yield StratumSpec("one query in each sequence", decoding, ("cross",), each_dtype=True)
    # Decoding sequences may go to a kernel of their own, which needs every feature too, and may split long keys.
    beside = sized | {"lengths": "mostly one", "sequences": "longer keys", "causal": True}
    yield StratumSpec("decoding beside a prompt, with every feature", beside | EVERY_SERVED, ("cross",))
    long = beside | {"batch": 3, "keys": between(1100, 1300), "lengths": "far apart", "gradients": ()}
    for name, queries in (("decoding", 1), ("decoding beside a prompt", between(17, 24))):
        yield StratumSpec(f"{name}, short keys beside long", long | {"queries": queries, "values": "edges"}, ("cross",))
    # Equal totals and equal longest lengths, though it is not self-attention.
    yield StratumSpec("the keys' lengths in reverse", varied | {"sequences": "reversed"}, ("cross",), each_dtype=True)
    # A launcher may take the number of tokens as a sign that every sequence decodes, or is as long as the others.
    for name, queries, needs in (("one query", 2, ("empty",)), ("a few queries", between(3, 9), ())):
        averaged = varied | {"lengths": "equal on average", "queries": queries}
        yield StratumSpec(f"{name} on average", averaged | {"sequences": "longer keys"}, ("cross", *needs))
        yield StratumSpec(f"{name} on average, as many keys", averaged | {"keys": queries, "queries": SAME}, needs)
    fields = varied | {"sequences": "some empty", "batch": 6}
    yield StratumSpec("sequences without queries or keys", fields, ("cross", "empty", "empty_rows"), each_dtype=True)
    fields = fields | {"sinks": "heavy", "lse": "returned"}  # a program that finds no keys must still count the sink
    yield StratumSpec("sequences without keys, with sinks", fields, ("cross", "empty", "empty_rows", "sinks"))
    fields = sized | {"lengths": "some zero", "batch": 8, "alibi": "bh", "keys": between(17, 33), "queries": SAME}
    yield StratumSpec("slopes beside empty sequences", fields, ("alibi", "empty"))
    for scores in ("cliff", "levels"):  # the highest scores lie in another sequence
        yield StratumSpec(f"neighbours' scores: {scores}", sized | {"scores": scores}, each_dtype=True)
    dropout = {"dropout_p": one(0.5, 0.1), "batch": 2, "keys": between(17, 32), "causal": st.booleans()}
    yield StratumSpec("dropout", dropout | {"head_size": head_size_near(settings, 32)}, ("dropout",), each_dtype=True)
