"""Strata about which keys a query sees: causal, mask and bias."""

from collections.abc import Iterator

from rudnn_conformance._cases.supports import DTYPE_NAMES
from rudnn_conformance._operations.attention.masks import PATTERNS
from rudnn_conformance._operations.attention.strata.fields import ALONE, COUNTING, HALF_TYPES, SAME, head_size_near, one
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import RunSettings
from rudnn_conformance.suite.strategies import between


def causal_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields: Fields

    def causal(name: str, fields: Fields, *needs: str, minor: bool = False) -> StratumSpec:
        base = StratumSpec("causal", {"causal": True}, ("causal",), each_dtype=True, minor=minor)
        return base | StratumSpec(name, fields, needs)

    several = between(130, 200) if settings.thorough else between(49, 64)
    yield causal("several tiles each way", {"queries": SAME, "keys": several, **ALONE, **COUNTING})
    yield causal("one query", {"queries": 1}, "cross")
    yield causal("fewer queries", {"queries": between(2, 33), "keys": between(34, 90)}, "cross")
    yield causal("more queries", {"queries": between(34, 90), "keys": between(2, 33)}, "cross")
    far = {"queries": between(257, 300), "keys": between(257, 300), "head_size": head_size_near(settings, 16)}
    yield causal("past position 256", far | ALONE | COUNTING | {"scores": "needle"}, minor=True)
    yield causal("higher scores hidden", {"queries": SAME, "keys": between(20, 50), "scores": "cliff"}, minor=True)
    loud = {"queries": between(2, 20), "keys": between(21, 70), "loud": True}
    yield causal("enormous keys hidden", loud, "cross", minor=True)
    for scale in (0.0, -1.0):
        yield causal(f"scale {scale}", {"scale": scale}, "scale")
    # A negative scale turns the least raw score into the greatest, which matters once they are far apart.
    for scores in ("cliff", "rising"):
        fields = {"scale": -0.5, "scores": scores, "queries": between(4, 20), "keys": between(130, 260), **ALONE}
        name, minor = f"negative scale, scores: {scores}", scores == "rising"
        yield StratumSpec(name, fields, ("scale",), ("float32", "float16"), each_dtype=True, minor=minor)
    for scale in (0.0, -0.3, 0.02, 1.0, 37.0):
        fields = {"scale": scale, "mask": one("", "random"), "scores": "normal" if scale == 0 else "channels"}
        yield StratumSpec(f"scale {scale}", fields, ("scale",), minor=True, each_dtype=scale > 0)


def mask_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    roomy = {"queries": between(33, 70), "keys": between(130, 200), **ALONE} if settings.thorough else {}
    for pattern in PATTERNS:
        fields = roomy | COUNTING | {"mask": pattern, "loud": True}
        if pattern in ("last key", "first key"):
            fields |= {"queries": between(2, 9), "keys": 257}
        if pattern == "both ends":  # as attention sinks before a window, with whole tiles of any size between them
            fields |= {"queries": between(2, 9), "keys": between(520, 560)}
        if pattern != "nothing":
            minor = pattern not in ("random", "last key", "first key")
            yield StratumSpec(f"mask: {pattern}", fields, ("hiding",), each_dtype=not minor, minor=minor)
        if pattern in ("last key", "first key", "both ends", "tiles", "left padding"):
            for form in ("-inf", "lowest"):
                yield StratumSpec(f"{form} bias: {pattern}", fields | {"mask_as": form}, ("bias",), minor=True)
    yield StratumSpec("square mask", {"mask": "random", "queries": SAME}, ("hiding",), minor=True)
    yield StratumSpec("mask over higher scores", {"mask": "right padding", "scores": "cliff"}, ("hiding",), minor=True)
    for form, need in (("boolean", "mask"), ("-inf", "bias")):
        empty, needs = {"mask_as": form, "empty_rows": True}, (need, "empty_rows")
        yield StratumSpec(f"empty rows, {form}", empty | {"mask": one("random", "triangle")}, needs, each_dtype=True)
        yield StratumSpec(f"every row empty, {form}", empty | {"mask": "nothing"}, needs, minor=True)
        for axes in ("b11k", "b1q1"):
            fields = empty | {"mask": "everything", "mask_axes": axes, "batch": 3}
            yield StratumSpec(f"empty rows, {form}, {axes}", fields, needs, minor=True)
    apart = {"batch": 2, "key_heads": 3, "queries": between(3, 12), "keys": between(5, 12)}
    for axes in ("b1qk", "1hqk", "11qk", "b11k", "bh1k", "1h1k", "111k", "bhq1", "hqk", "1qk", "qk", "1k", "k", ""):
        ranks = ("ranks",) if len(axes) < 4 else ()
        fields = apart | {"mask_axes": axes} | ({"batch": 3} if axes == "hqk" else {})
        if "k" in axes:
            masked = fields | {"mask": "random"}
            yield StratumSpec(f"mask on axes {axes}", masked, ("mask", *ranks), minor=axes != "b1qk")
        minor = axes not in ("1hqk", "b1qk")  # its gradient is summed over items in one, and over heads in the other
        yield StratumSpec(f"bias on axes {axes or 'none'}", fields | {"bias": "normal"}, ("bias", *ranks), minor=minor)


def bias_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    def bias(name: str, fields: Fields, dtypes: tuple[str, ...] = DTYPE_NAMES, minor: bool = True) -> StratumSpec:
        return StratumSpec(f"bias: {name}", fields, ("bias",), dtypes, each_dtype=True, minor=minor)

    for regime in ("normal", "steep", "slopes", "zeros and ones", "zeros", "depths"):
        yield bias(regime, {"bias": regime, "values": one("normal", "identity")}, minor=regime != "normal")
    yield bias("with a scale", {"bias": "normal", "scale": one(0.3, 2.0), "mask": "random", "mask_as": "-inf"})
    several = {"queries": between(65, 80), "keys": between(130, 150), **ALONE}
    yield bias("several tiles", several | {"bias": "normal"})
    yield bias("float32 beside half", {"bias": "steep", "float32_bias": True, "values": "identity"}, HALF_TYPES, False)
    rows = {"mask": one("random", "left padding"), "empty_rows": True, "keys": between(20, 70)}
    yield bias("rows of the lowest value", rows | {"mask_as": "lowest"}, minor=False)
    yield bias("learned, with rows of the lowest value", rows | {"mask_as": "lowest", "bias": "zeros"})
    yield bias("learned, beside -inf", rows | {"mask_as": "-inf", "bias": "normal"})
    yield bias("rows of -1e4 or -1e9", rows | {"mask_as": "deep"})
    yield bias("rows of the lowest float32", rows | {"mask_as": "lowest", "float32_bias": True}, HALF_TYPES)
    yield bias("the lowest float32", {"mask": "random", "mask_as": "lowest", "float32_bias": True}, HALF_TYPES)
    yield bias("depths beside -inf", {"bias": "depths", "mask": "random", "mask_as": "-inf"}, minor=False)
