"""Strata that tempt a function into a shortcut: reading a packed buffer, keeping a cache, skipping a tile."""

from collections.abc import Iterator

from hypothesis import strategies as st

from rudnn_conformance._operations.attention.strata.fields import ALONE, SAME, head_size_near, one
from rudnn_conformance._operations.attention.strata.shapes import BY_TOKEN
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec, short_of_time
from rudnn_conformance.suite import Layout, RunSettings
from rudnn_conformance.suite.strategies import between

# The buffer's shape, the axis of (B, H, L, D) along which its parts are joined, its layout, and what they need.
_PACKINGS = (
    ("(n, B, H, L, D)", 0, Layout(), ()),
    ("(B, n, H, L, D)", 1, Layout(), ("sliced",)),
    ("(B, H, n, L, D)", 2, Layout(), ("sliced",)),
    ("(B, H, L, n, D)", 3, Layout(), ("sliced",)),
    ("(B, L, n, H, D)", 1, Layout(order=BY_TOKEN), ("sliced", "transposed")),
    ("(B, L, H, n, D)", 3, Layout(order=BY_TOKEN), ("sliced", "transposed")),
)


def shortcut_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    if short_of_time(settings):  # rudnn's own kernels take none of these shortcuts; the longer profiles make sure
        return
    yield from _packed_specs(settings)
    yield from _growing_specs(settings)
    yield from _stray_row_specs(settings)


def _packed_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    size = head_size_near(settings, 64)
    aligned = () if size % 8 == 0 else ("misaligned",)
    for shape, axis, layout, needs in _PACKINGS:
        fields = {"packed_axis": axis, "k_layout": layout, "batch": 2, "key_heads": 2, "head_size": size}
        for packed, more in (
            ("kv", {"group": one(1, 2), "queries": one(1, 5), "gradients": ()}),
            ("qkv", {"queries": SAME, "keys": between(3, 20), "causal": st.booleans()}),
        ):
            name = f"{packed} packed as {shape}"
            yield StratumSpec(name, fields | more | {"packed": packed}, needs + aligned, each_dtype=True)
        yield StratumSpec(f"vk packed as {shape}", fields | {"packed": "vk", "keys": between(3, 20)}, needs + aligned)


def _growing_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields = {"batch": 2, "key_heads": 2, "group": one(1, 2), "queries": 1, "keys": between(340, 400)}
    fields |= {"head_size": head_size_near(settings, 32), "gradients": ()}
    for how, needs in (("in place", ("cross", "sliced")), ("by copying", ("cross",))):
        yield StratumSpec(f"a cache that grows {how}", fields | {"law": f"grow {how}"}, needs, each_dtype=True)


def _stray_row_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    sized = ALONE | {"keys": between(300, 320), "head_size": head_size_near(settings, 16)}
    for scores in ("a few rows look late", "a few rows look early"):
        fields = sized | {"scores": scores}
        yield StratumSpec(f"scores: {scores}", fields | {"queries": between(66, 80)}, each_dtype=True)
        yield StratumSpec(f"scores: {scores}, causal", fields | {"queries": SAME, "causal": True}, ("causal",))
        decoding = fields | {"queries": 1, "group": 4, "gradients": ()}
        yield StratumSpec(f"scores: {scores}, decoding", decoding, ("cross", "gqa"))
