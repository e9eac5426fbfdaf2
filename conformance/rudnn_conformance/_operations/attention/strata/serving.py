"""Strata for the serving features, whichever way the keys are stored: each alone, in pairs, and all at once."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

from hypothesis import strategies as st

from rudnn_conformance._operations.attention.strata.fields import ALONE, SAME, head_size_near, one
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec, supported
from rudnn_conformance.suite import Layout, RunSettings
from rudnn_conformance.suite.strategies import between

# Each is strong enough to show beside any other, in any type.
_FEATURES = {
    spec.name: replace(spec, needs=(spec.name,))
    for spec in (
        StratumSpec("window", {"window": st.tuples(one(3, 1, 7, 15, 16), one(2, 1, 5))}),
        StratumSpec("softcap", {"softcap": one(1.0, 0.5, 1.5)}),
        StratumSpec("alibi", {"alibi": one("h", "bh")}),
        StratumSpec("sinks", {"sinks": "heavy"}),
        StratumSpec("lse", {"lse": "returned"}),
        StratumSpec("key_lengths", {"key_lengths": "ragged", "batch": 2}),
    )
}
_CAUSAL = StratumSpec("causal", {"causal": True}, ("causal",))
_PARTNERS = (
    _CAUSAL,
    StratumSpec("grouped heads", {"key_heads": 2, "group": one(2, 3)}, ("gqa",)),
    StratumSpec("a scale", {"scale": one(0.6, 0.07)}, ("scale",)),
    StratumSpec("a negative scale", {"scale": -0.4}, ("scale",)),
    StratumSpec("no gradients", {"gradients": ()}, ("gradients",)),
    StratumSpec("a mask", {"mask": "random"}, ("mask",)),
    StratumSpec("a bias", {"bias": "normal", "mask": one("", "random")}, ("bias",)),
    StratumSpec("dropout", {"dropout_p": 0.3, "queries": between(18, 24), "keys": between(25, 32)}, ("dropout",)),
)
_THIN = {"batch": 1, "key_heads": 1, "group": one(1, 2)}
_DECODING = {"queries": 1, "key_heads": 2, "group": one(2, 4), "gradients": ()}
# The shapes at which kernels change path.
_SHAPES = (
    StratumSpec("as many queries as keys", {"queries": SAME, "keys": between(33, 70)}),
    StratumSpec("more queries", {"queries": between(50, 80), "keys": between(18, 33)}, ("cross",)),
    StratumSpec("decoding", _DECODING | {"keys": between(40, 130)}, ("cross",)),
    StratumSpec("decoding from a long cache", _DECODING | {"keys": between(2100, 2300), "batch": 1}, ("cross",)),
    StratumSpec("a few queries", _DECODING | {"queries": between(2, 7), "keys": between(520, 600)}, ("cross",)),
    StratumSpec("a chunk of a prompt", _THIN | {"queries": between(66, 80), "keys": between(270, 330)}, ("cross",)),
    StratumSpec("a prompt", ALONE | {"queries": SAME, "keys": between(260, 280)}),
    StratumSpec("whole tiles", _THIN | {"queries": one(128, 64), "keys": one(128, 256)}),
)


def serving_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    features = supported(_FEATURES.values(), settings)
    if not features:
        return
    sized = {"batch": 2, "key_heads": 2, "queries": between(20, 36), "keys": between(45, 75), "values": "identity"}
    base = StratumSpec("serving", sized | {"head_size": head_size_near(settings, 16)})
    for feature in features:
        yield replace(base, each_dtype=True) | feature
        for variant in _variants(feature.name, settings):
            yield replace(base, each_dtype=variant.each_dtype) | feature | variant
        for partner in _PARTNERS:
            yield base | feature | partner
        for shape in _SHAPES:
            yield base | shape | feature
            yield base | shape | feature | _CAUSAL
    for first, second in combinations(features, 2):
        yield base | first | second
        yield base | first | second | _CAUSAL  # many kernels have these features only when causal
    yield from _joint_specs(base, features, settings)


def _joint_specs(base: StratumSpec, features: list[StratumSpec], settings: RunSettings) -> Iterator[StratumSpec]:
    """For the faults that need three things or more."""
    every: Fields = {name: value for feature in features for name, value in feature.fields.items() if name != "batch"}
    off = {"window": None, "softcap": None}
    some = {name: st.one_of(st.just(off.get(name, "")), _strategy(value)) for name, value in every.items()}
    sizes = [head_size_near(settings, size) for size in (16, 64, 128, 40, 80)]
    some |= {"causal": st.booleans(), "group": one(1, 2, 3), "scale": one(None, 0.3), "head_size": one(*sizes)}
    some |= {"value_size": one(None, None, *sizes[:2]), "values": one("identity", "normal")}
    mixed = StratumSpec("mixed", some | {"scores": one("channels", "normal", "rising", "sink")})
    yield replace(base, each_dtype=True, count=6) | mixed
    for shape in _SHAPES:
        yield base | StratumSpec("all at once", every | {"group": 2}) | shape | _CAUSAL
        yield replace(base, count=2) | mixed | shape
    for size in dict.fromkeys(head_size_near(settings, size) for size in (64, 128, 256)):
        fields = every | {"head_size": size, "causal": True, "group": 2, "key_heads": 1}
        yield replace(base, each_dtype=True) | StratumSpec(f"all at once, head size {size}", fields)
    yield base | StratumSpec(
        "strided lengths, slopes and sinks", every | {"small_layout": Layout(step=2)}, ("strided",)
    )


def _strategy(value: object) -> st.SearchStrategy[object]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


def _variants(feature: str, settings: RunSettings) -> Iterator[StratumSpec]:
    """The values at which one feature goes wrong."""
    # Rows without keys: at the top if aligned lower-right, and else at the bottom.
    overhang = {"queries": between(40, 50), "keys": between(5, 20), "causal": True, "window": (3, 0)}
    if feature in ("softcap", "alibi", "sinks", "lse"):
        yield StratumSpec("rows that see no key", overhang, ("cross", "empty_rows"), each_dtype=True)
        masked = {"mask": "random", "empty_rows": True}
        yield StratumSpec("rows that a mask hides", masked, ("hiding", "empty_rows"))
        for scores in ("all negative", "levels", "cliff"):
            yield StratumSpec(f"scores: {scores}", {"scores": scores, "keys": between(66, 140)})
    at_the_end = settings.supports.align == "lower_right"  # or a causal step would see only the first keys
    if feature in ("alibi", "sinks", "lse"):
        # A decoding kernel pads a group's heads to a tile, or shares them among tiles, and must still find each head.
        for name, groups in (("padded", one(3, 5, 6, 7)), ("large", one(17, 20, 24))):
            for step, queries in (("decoding", 1), ("a few queries", between(2, 5))):
                fields = _DECODING | {"group": groups, "queries": queries, "causal": at_the_end}
                yield StratumSpec(f"{name} groups, {step}", fields, ("cross", "gqa"))
    if feature == "window":
        yield from _window_variants()
    if feature == "softcap":
        for cap in (30.0, 50.0, 5.0):
            yield StratumSpec(f"of {cap:g}", {"softcap": cap, "scores": "steep" if cap > 5 else "peaked"})
        yield StratumSpec("far above the scores", {"softcap": 50.0})
        # Many of these scores are hundreds of times the cap, where a tanh built from exp overflows.
        yield StratumSpec("of huge scores", {"scores": "in the thousands"}, each_dtype=True)
    if feature == "alibi":
        for axes, group in product(("h", "bh"), (1, 3)):
            yield StratumSpec(f"on axes {axes}, groups of {group}", {"alibi": axes, "batch": 3, "group": group})
        yield StratumSpec("as many items as heads", {"alibi": "h", "batch": 3, "key_heads": 3})
    if feature == "sinks":
        yield StratumSpec("light", {"sinks": "normal", "keys": between(2, 9), "queries": SAME}, each_dtype=True)
        yield StratumSpec("extreme", {"sinks": "extreme", "key_heads": 3, "lse": "returned"}, each_dtype=True)
        yield StratumSpec("their gradient alone", {"gradients": ("sinks",)}, ("gradients",))
    if feature == "lse":
        yield StratumSpec("one key", {"keys": 1, "queries": SAME})
        yield StratumSpec("as many queries as heads", {"keys": 4, "queries": SAME, "key_heads": 4})
    if feature == "key_lengths":
        several = {"batch": 4, "key_heads": 1, "queries": between(2, 9), "keys": between(130, 200)}
        for regime, causal in product(("at edges", "last full", "far apart", "full"), (False, True)):
            yield StratumSpec(f"{regime}, causal {causal}", several | {"key_lengths": regime, "causal": causal})
        # The splits are planned for the longest item, so most of a short one's have no key.
        for count in (1, 3):
            apart = _DECODING | {"key_heads": 1, "queries": count, "keys": between(1100, 1300), "causal": at_the_end}
            yield StratumSpec(f"short beside long, {count} in a step", apart | {"key_lengths": "far apart"}, ("cross",))
        yield StratumSpec("high scores past them", {"loud": True}, each_dtype=True)
        others = {"causal": True, "lse": "returned", "sinks": one("", "heavy"), "batch": 3}
        yield StratumSpec("fewer than the queries", others | {"key_lengths": "short"}, ("empty_rows",))
        empty = others | {"key_lengths": "some zero", "causal": st.booleans()}
        yield StratumSpec("some zero", empty, ("empty_rows", "empty"), each_dtype=True)
        yield StratumSpec("some zero, with sinks", empty | {"sinks": "heavy"}, ("empty_rows", "empty", "sinks"))


def _window_variants() -> Iterator[StratumSpec]:
    windows = ((0, 0), (0, 3), (3, 0), (4, None), (None, 4), (0, None), (None, 0), (1000, 1000), (1000, 2), (2, 1000))
    for window, causal in product(windows, (False, True)):
        yield StratumSpec(f"{window}, causal {causal}", {"window": window, "causal": causal})
    # A kernel may drop a window that it takes to cover everything, by the wrong length or by one key too few.
    square = {"queries": SAME, "keys": 20, "key_lengths": "full"}
    yield StratumSpec("one short of everything", square | {"window": (18, 18)})
    for name, queries, keys, needs in (("queries", 6, 40, ()), ("keys", 40, 6, ("empty_rows",))):
        fields = {"queries": queries, "keys": keys, "window": (9, 9)}
        yield StratumSpec(f"wider than the {name}", fields, ("cross", *needs))
    # A wide window has hidden, partial and whole tiles in each row of them, and its edge meets theirs.
    wide = ALONE | {"scores": "gentle", "upstream": "identity"}
    for left in (31, 32, 63, 64, 65, 127, 128, 200):
        fields = wide | {"window": st.tuples(st.just(left), one(0, left, 33)), "keys": between(left + 135, left + 160)}
        yield StratumSpec(f"of {left}", fields | {"queries": SAME, "causal": st.booleans()})
        chunk = fields | {"queries": between(33, 70), "causal": True}
        yield StratumSpec(f"of {left}, a chunk", chunk, ("cross",))
    fields = _DECODING | {"window": one((511, 0), (1023, 0), (700, None)), "keys": between(1500, 1700), "causal": True}
    yield StratumSpec("long, decoding", fields | {"scores": "gentle"}, ("cross",), each_dtype=True)
    for left in (1023, 4095):  # as models have them. The keys inside such a window are split among programs
        for step, counts in (("decoding", 1), ("a few queries", between(2, 7))):
            fields = _DECODING | {"window": (left, 0), "keys": between(left + 100, left + 300), "queries": counts}
            fields |= {"causal": True, "scores": "gentle", "values": "edges", "batch": 1, "key_heads": 1}
            yield StratumSpec(f"of {left}, {step}", fields, ("cross",))
    for scores in ("cliff", "all negative"):  # a row's first tiles are hidden wholly, or hold its highest scores
        fields = {"scores": scores, "queries": SAME, "keys": between(130, 150), **ALONE}
        yield StratumSpec(f"scores: {scores}", fields, each_dtype=True)
