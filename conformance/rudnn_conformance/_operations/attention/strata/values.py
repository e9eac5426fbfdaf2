"""Strata about the values in the tensors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hypothesis import strategies as st

from rudnn_conformance._operations.attention.cases import SdpaCase
from rudnn_conformance._operations.attention.strata.fields import ALONE, HALF_TYPES, WIDE_TYPES, head_size_near, one
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import RunSettings
from rudnn_conformance.suite.strategies import between


def regime_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields: Fields
    sized = {"queries": between(6, 20), "keys": between(66, 140), "head_size": head_size_near(settings, 16), "batch": 1}
    for scores in ("peaked", "offset keys", "sink", "all negative", "levels", "rising", "cliff", "needle"):
        fields = sized | {"scores": scores, "values": one("normal", "identity")}
        yield StratumSpec(f"scores: {scores}", fields, each_dtype=True, minor=scores in ("levels", "needle"))
    for scores in ("in the thousands", "large q", "large k", "zero rows"):
        yield StratumSpec(f"scores: {scores}", {"scores": scores}, each_dtype=True, minor=True)
    for scores in ("peaked", "steep"):  # with one key for each channel, even the least weight is seen on its own
        fields = sized | {"scores": scores, "values": "identity", "keys": 16, "gradients": ()}
        yield StratumSpec(f"small weights, {scores}", fields, each_dtype=True, minor=True)
    # Over a long row, tiles of any size and split keys meet these regimes too.
    far = sized | {"key_heads": 4, "queries": 1, "keys": between(1025, 1100)}
    for scores in ("cliff", "levels", "rising"):
        name = f"scores: {scores}, over 1,024 keys"
        yield StratumSpec(name, far | {"scores": scores}, ("cross",), ("float32", "float16"), minor=True)
    # The usual cures for a hidden first tile, a maximum of 0 or a finite floor, fail on low scores after it.
    late = {"mask": "last key", "scores": "all negative", "key_heads": 1, "queries": 3, "keys": 257}
    yield StratumSpec("low scores after hidden tiles", sized | late, ("hiding",), each_dtype=True)
    for name, fields, need in (
        ("low scores after -inf", {"mask_as": "-inf"}, "bias"),
        ("a deep bias after -inf", {"mask_as": "-inf", "bias": "depths", "queries": 10}, "bias"),
        ("low scores after hidden splits", {"queries": 1, "keys": between(1025, 1100)}, "cross"),
        ("low scores before hidden splits", {"queries": 1, "keys": between(1025, 1100), "mask": "first key"}, "cross"),
    ):
        yield StratumSpec(name, sized | late | fields, ("hiding", need), minor=True)
    few = {"batch": 1, "key_heads": 3, "queries": 8, "keys": between(3, 8), "scale": 1.0}
    for hiding, needs in (({}, ()), ({"causal": True}, ("causal",)), ({"mask": "random"}, ("hiding",))):
        name = f"scores past any sentinel, {next(iter(hiding), 'all visible')}"
        yield StratumSpec(name, few | hiding | {"scores": "powers"}, needs, each_dtype=True, minor=not hiding)
    fields = few | {"scores": "far powers", "causal": st.booleans()}
    yield StratumSpec("scores past float16", fields, dtypes=("float16",))
    yield StratumSpec("products past float16", sized | {"scores": "past float16", "keys": 9}, dtypes=("float16",))
    irregular = {"scores": "huge", "keys": between(1, 4), "head_size": head_size_near(settings, 24), "scale": 0.37}
    yield StratumSpec("huge irregular scores", irregular, dtypes=WIDE_TYPES, each_dtype=True)
    long = sized | ALONE | {"scores": "flat", "queries": 2, "keys": between(1025, 1100)}
    yield StratumSpec("sums past the type's range", long | {"values": "largest", "gradients": ()}, each_dtype=True)
    yield StratumSpec("a long sum of ones", long | {"values": "ones"}, each_dtype=True, minor=True)
    for values in ("ones", "largest", "tiny", "outliers"):
        yield StratumSpec(f"values: {values}", {"values": values}, each_dtype=True, minor=True)
    for upstream in ("large", "tiny", "outliers"):
        yield StratumSpec(f"upstream: {upstream}", {"upstream": upstream}, ("gradients",), each_dtype=True, minor=True)


def statistical_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """Independent random data, on which errors far inside the worst-case bound still stand out."""
    sample = {"statistical": True, "batch": 1, "scores": "normal", "head_size": head_size_near(settings, 64)}
    short = sample | {"key_heads": 4 if settings.thorough else 2, "queries": 63, "keys": 63}
    yield StratumSpec("statistics of short rows", short, each_dtype=True)
    # With a common offset in V the weights' rounding averages out, and what remains is the accumulator's.
    long = sample | {"key_heads": 1, "queries": 96, "values": "offset", "gradients": ()}
    yield StratumSpec("statistics of long rows", long | {"keys": 8191 if settings.thorough else 1023}, each_dtype=True)
    tall = sample | {"key_heads": 2, "queries": 1023, "keys": 31, "upstream": "offset"}
    of_gradients = partial(StratumSpec, needs=("cross", "gradients"), dtypes=HALF_TYPES, each_dtype=True, minor=True)
    yield of_gradients("statistics of long columns", tall)
    # The same for the sums behind dQ and dK.
    gentle = sample | {"key_heads": 1, "scores": "gentle", "head_size": head_size_near(settings, 16)}
    terms = 8191 if settings.thorough else 2047  # the relaxed class has more slack, which takes a longer sum to pass
    for name, fields in (
        ("dQ", {"queries": 96, "keys": terms, "values": "echo", "gradients": ("q",)}),
        ("dK", {"queries": terms, "keys": 32, "upstream": "echo", "gradients": ("k",)}),
    ):
        yield of_gradients(f"statistics of a long sum in {name}", gentle | fields)
    # Kernels have paths of their own for decoding, and for the shapes that are tuned the most.
    decode = long | {"key_heads": 32, "queries": 1, "keys": 2047, "head_size": head_size_near(settings, 16)}
    if settings.thorough:
        yield StratumSpec("statistics of one query", decode, ("cross",), HALF_TYPES, each_dtype=True)
    tuned = {"key_heads": 1, "queries": 256, "keys": 256, "head_size": head_size_near(settings, 128)}
    yield StratumSpec("statistics of whole tiles", sample | tuned | {"causal": True}, each_dtype=True, minor=True)
    varied = short | {"key_heads": 2, "scores": "peaked", "causal": True, "gradients": ()}
    yield StratumSpec("statistics of peaked rows", varied, each_dtype=True, minor=True)


def tracked_cases(settings: RunSettings) -> Iterator[tuple[str, SdpaCase]]:
    """Fixed inputs, whose error is followed over time. Changing one breaks its line in every history."""
    size = head_size_near(settings, 64)
    for dtype in settings.supports.dtypes:
        common = SdpaCase(dtype=dtype, head_size=size)
        yield "causal, 128 by 128", replace(common, queries=128, keys=128, causal=True)
        yield "offset keys, 32 by 512", replace(common, queries=32, keys=512, scores="offset keys")
