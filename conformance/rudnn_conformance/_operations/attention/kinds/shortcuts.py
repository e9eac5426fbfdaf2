"""Kinds of case that tempt a function into a shortcut: reading a packed buffer, keeping a cache, skipping a tile."""

from collections.abc import Iterator

from hypothesis import strategies as st

from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.strategies import between
from rudnn_conformance._operations.attention.drawing import SAME, Kind, one, plainest_head_size, short_of_time
from rudnn_conformance._operations.attention.kinds.pins import ALONE

_BY_TOKEN = Layout(order=(0, 2, 1, 3))
# The buffer's shape, the axis of (B, H, L, D) along which its parts are joined, its layout, and what they need.
_PACKINGS = (
    ("(n, B, H, L, D)", 0, Layout(), ()),
    ("(B, n, H, L, D)", 1, Layout(), ("sliced",)),
    ("(B, H, n, L, D)", 2, Layout(), ("sliced",)),
    ("(B, H, L, n, D)", 3, Layout(), ("sliced",)),
    ("(B, L, n, H, D)", 1, _BY_TOKEN, ("sliced", "transposed")),
    ("(B, L, H, n, D)", 3, _BY_TOKEN, ("sliced", "transposed")),
)


def shortcut_kinds(settings: RunSettings) -> Iterator[Kind]:
    if short_of_time(settings):  # rudnn's own kernels take none of these shortcuts; the longer profiles make sure
        return
    yield from _packed_kinds(settings)
    yield from _growing_kinds(settings)
    yield from _stray_row_kinds(settings)


def _packed_kinds(settings: RunSettings) -> Iterator[Kind]:
    size = plainest_head_size(settings.supports, 64)
    aligned = () if size % 8 == 0 else ("misaligned",)
    for shape, axis, layout, needs in _PACKINGS:
        pins = {"packed_axis": axis, "k_layout": layout, "batch": 2, "key_heads": 2, "head_size": size}
        for packed, more in (
            ("kv", {"group": one(1, 2), "queries": one(1, 5), "gradients": ()}),
            ("qkv", {"queries": SAME, "keys": between(3, 20), "causal": st.booleans()}),
        ):
            yield Kind(
                f"{packed} packed as {shape}", pins | more | {"packed": packed}, needs + aligned, each_dtype=True
            )
        yield Kind(f"vk packed as {shape}", pins | {"packed": "vk", "keys": between(3, 20)}, needs + aligned)


def _growing_kinds(settings: RunSettings) -> Iterator[Kind]:
    pins = {
        "batch": 2,
        "key_heads": 2,
        "group": one(1, 2),
        "queries": 1,
        "keys": between(340, 400),
        "head_size": plainest_head_size(settings.supports, 32),
        "gradients": (),
    }
    yield Kind("a cache that grows in place", pins | {"law": "grow in place"}, ("cross", "sliced"), each_dtype=True)
    yield Kind("a cache that grows by copying", pins | {"law": "grow by copying"}, ("cross",), each_dtype=True)


def _stray_row_kinds(settings: RunSettings) -> Iterator[Kind]:
    sized = ALONE | {"keys": between(300, 320), "head_size": plainest_head_size(settings.supports)}
    for scores in ("a few rows look late", "a few rows look early"):
        pins = sized | {"scores": scores}
        yield Kind(f"scores: {scores}", pins | {"queries": between(66, 80)}, each_dtype=True)
        yield Kind(f"scores: {scores}, causal", pins | {"queries": SAME, "causal": True}, ("causal",))
        yield Kind(f"scores: {scores}, decoding", pins | {"queries": 1, "group": 4, "gradients": ()}, ("cross", "gqa"))
