"""Strata about how the function is called."""

from collections.abc import Iterator

from hypothesis import strategies as st

from rudnn_conformance._operations.attention.masks import PATTERNS
from rudnn_conformance._operations.attention.strata.fields import ALONE, SAME, head_size_near, one
from rudnn_conformance._operations.attention.strata.shapes import COMMON_HEAD_SIZES, OPERANDS, OTHER_HEAD_SIZES
from rudnn_conformance._operations.shared.common_strata import subsets
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import Layout, RunSettings
from rudnn_conformance.suite.strategies import between, layouts, lengths


def call_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields: Fields
    for wanted in subsets(("q", "k", "v", "bias"))[:-1]:
        fields = {"gradients": wanted, "bias": "normal" if "bias" in wanted or len(wanted) == 3 else one("", "normal")}
        needs = ("gradients", "bias") if "bias" in wanted else ("gradients",)
        yield StratumSpec(f"gradients of {', '.join(wanted)}", fields, needs, minor=len(wanted) > 1)
    varied = {"mask": one("", "random"), "causal": st.booleans()}
    yield StratumSpec("the same call twice", varied | {"law": "repeat"}, each_dtype=True)
    yield StratumSpec("two calls interleaved", {"law": "interleave", "mask": "random"})
    interleaved = StratumSpec("two calls interleaved", {"law": "interleave"}, minor=True)
    yield interleaved | StratumSpec("without a mask", {"causal": st.booleans()})
    yield interleaved | StratumSpec("with a bias", {"bias": "normal"}, ("bias",))
    yield StratumSpec("inputs overwritten between calls", {"law": "overwrite", "mask": "random"})
    for name, changed, required in (
        ("a bias", {"bias": "normal"}, ("bias",)),
        ("a mask of whole tiles", {"mask": "tiles", "queries": 64, "keys": 320, **ALONE}, ("hiding",)),
        ("no gradients", {"gradients": (), "queries": 1}, ()),
    ):
        fields = changed | {"law": "overwrite"}
        yield StratumSpec(f"inputs overwritten between calls, {name}", fields, required, minor=True)
    yield StratumSpec("keys permuted", {"law": "permute", "mask": "random"}, minor=True)
    fields = {"law": "sum", "scores": "flat", "bias": "steep", "upstream": "offset"}
    yield StratumSpec("weights sum to 1", fields, ("gradients",))
    fields = {"aliased": True, "scores": "normal", "gradients": one((), ("q", "k"))}
    yield StratumSpec("q, k and v are one tensor", fields, minor=True)
    dropout = {"dropout_p": one(0.5, 0.1, 0.8), "keys": between(17, 32), "head_size": head_size_near(settings, 32)}
    yield StratumSpec("dropout", dropout | varied, ("dropout",), each_dtype=True)
    length = 34 if settings.forces_plans else 130
    square = {"queries": SAME, "keys": length, "head_size": head_size_near(settings, length), **ALONE}
    yield StratumSpec("dropout over several tiles", dropout | square | {"causal": True}, ("dropout",), minor=True)
    yield StratumSpec("dropout of everything", {"dropout_p": 1.0}, ("dropout",), minor=True)
    sample = dropout | square | {"batch": 2, "key_heads": 2, "gradients": (), "law": "independent dropout"}
    yield StratumSpec("dropout is random", sample, ("dropout",))


def mixed_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """Everything at once, for the faults that need a pairing which nobody thought of."""
    sizes = settings.supports.head_sizes or COMMON_HEAD_SIZES[:3] + OTHER_HEAD_SIZES[:11]
    fields = {
        "group": one(1, 1, 2, 3),
        "queries": lengths(1, 70),
        "keys": lengths(1, 70),
        "batch": one(1, 2) if settings.thorough else 1,
        "head_size": one(*sizes),
        "value_size": st.one_of(st.none(), st.none(), one(*sizes)),
        "scores": one("channels", "channels", "normal", "gentle", "needle", "sink", "rising"),
        "values": one("normal", "identity", "offset"),
        "scale": one(None, None, 0.37, -0.11),
        "causal": one(False, False, True),
        "mask": st.one_of(st.just(""), one(*PATTERNS)),
        "mask_as": one("boolean", "boolean", "-inf", "lowest"),
        "mask_axes": one("bhqk", "b1qk", "1hqk", "b11k", "qk"),
        "empty_rows": one(False, False, True),
        "bias": one("", "", "", "normal", "slopes"),
        "float32_bias": st.booleans(),
    }
    for operand in OPERANDS:
        fields[f"{operand}_layout"] = st.one_of(st.just(Layout()), layouts(4, settings.supports.layouts))
    yield StratumSpec("mixed", fields, count=16 if settings.thorough else 6, each_dtype=True)
    # Sizes at which functions change path: whole tiles, where bounds go unchecked; hundreds; and long caches.
    single = {"batch": 1, "key_heads": 1, "group": one(1, 1, 2), "head_size": one(*sizes[:2])}
    whole = {"queries": one(64, 128), "keys": one(64, 128, 192, 256)}
    yield StratumSpec("mixed, whole tiles", fields | single | whole, count=3, each_dtype=True, minor=True)
    hundreds = {"queries": lengths(100, 300), "keys": lengths(130, 640), "group": 1}
    yield StratumSpec("mixed, hundreds", fields | single | hundreds, each_dtype=True, minor=True)
    long = {"queries": one(1, 1, 2, 5), "keys": st.one_of(one(1024, 2048, 512), between(513, 2100)), "causal": False}
    long |= {"head_size": head_size_near(settings, 16)}
    yield StratumSpec("mixed, long", fields | single | long, ("cross",), count=2, each_dtype=True, minor=True)
    square = {"queries": SAME, "keys": 128, "batch": 1, "key_heads": 2, "head_size": head_size_near(settings, 64)}
    for name, hiding in (("causal", {"causal": True}), ("a mask", {"mask": "random"}), ("a bias", {"bias": "normal"})):
        yield StratumSpec(f"whole tiles, {name}", square | hiding, minor=True)
