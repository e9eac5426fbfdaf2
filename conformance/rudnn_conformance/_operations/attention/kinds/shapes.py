"""Kinds of case about lengths, sizes, ranks and memory layouts."""

from collections.abc import Iterator
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, between, layouts_of_kind, lengths
from rudnn_conformance._operations.attention.drawing import SAME, Kind, one, plainest_head_size
from rudnn_conformance._operations.attention.kinds.pins import (
    ALONE,
    COMMON_HEAD_SIZES,
    COUNTING,
    OPERANDS,
    OTHER_HEAD_SIZES,
)

_LEADING_AXES = (
    ("h", "h", "h"),
    ("bh", "1h", "1h"),
    ("", "", ""),
    ("obh", "obh", "obh"),
    ("1h", "bh", "bh"),
    ("bh", "b1", "b1"),
    ("b1", "bh", "bh"),
    ("bh", "bh", "1h"),
    ("bh", "1h", "b1"),
    ("bh", "h", "h"),
    ("bh", "", ""),
    ("", "bh", "bh"),
    ("obh", "bh", "bh"),
    ("obh", "o1h", "1bh"),
    ("h", "obh", "obh"),
    ("1h", "1h", "bh"),
)


def length_kinds(settings: RunSettings) -> Iterator[Kind]:
    pins: dict[str, Any]
    yield Kind("plain", {"scores": "normal"}, each_dtype=True)
    yield Kind("one key", {"keys": 1}, each_dtype=True)
    yield Kind("one query", {"queries": 1, "keys": lengths(30, 300), **COUNTING}, ("cross",), each_dtype=True)
    tails = {"queries": SAME, "batch": 1, "key_heads": 2}
    yield Kind("one past a tile", tails | {"keys": one(17, 33, 65), "values": "offset"}, each_dtype=True)
    for length in (1, 2, 63, 64, 127, 128, 129, 192, 256, 257, 512):
        yield Kind(f"length {length}", {"queries": SAME, "keys": length, **ALONE, **COUNTING}, minor=True)
    yield from _multiples_of_a_smaller_tile(settings)
    # A padding key has the score 0, so it outweighs keys whose scores are all negative.
    for length in (15, 63, 65, 127, 255):
        pins = {"queries": 3, "keys": length, **ALONE, "scores": "below zero", "values": "offset"}
        yield Kind(f"{length} keys below zero", pins, each_dtype=length in (63, 127), minor=length != 63)
    long = ALONE | COUNTING | {"queries": between(2, 9), "keys": between(1025, 1100)}
    yield Kind("over 1,024 keys", long | {"head_size": plainest_head_size(settings.supports, 128)}, each_dtype=True)
    for name, pins, need in (
        ("a mask", {"mask": "random"}, "hiding"),
        ("a bias", {"bias": "normal"}, "bias"),
        ("grouped heads", {"key_heads": 2, "group": 2, "head_size": plainest_head_size(settings.supports)}, "gqa"),
        ("several items", {"batch": 2, "queries": 1, "head_size": plainest_head_size(settings.supports)}, "cross"),
    ):
        yield Kind(f"over 1,024 keys with {name}", long | pins, (need,), minor=True)
    tall = {"queries": between(1025, 1100), "keys": between(2, 20), **ALONE, "upstream": "identity"}
    yield Kind("over 1,024 queries", tall, ("cross",), each_dtype=True, minor=True)
    for axis, needs in (("queries", ("cross",)), ("keys", ("cross", "empty_rows")), ("batch", ())):
        yield Kind(f"no {axis}", {axis: 0, "causal": st.booleans()}, ("empty", *needs))
    yield Kind("no queries or keys", {"queries": 0, "keys": 0}, ("empty",), minor=True)
    if settings.foreign or settings.device != "cpu":
        small = {"head_size": plainest_head_size(settings.supports), **ALONE}
        needles = {"queries": 7, "keys": between(4097, 4200), "scores": "needle"}
        yield Kind("over 4,096 keys", small | needles, each_dtype="cross" in settings.supports.features)
        yield Kind("over 4,096 queries", small | tall | {"queries": between(4097, 4200), "keys": 3}, ("cross",))
        yield Kind(
            "over 65,536 keys", small | {"queries": 1, "keys": 66_000, "scores": "needle", "gradients": ()}, ("cross",)
        )
        square = small | COUNTING | {"queries": SAME, "keys": between(2050, 2120), "causal": True}
        yield Kind("long and square", square, each_dtype=True)


def _multiples_of_a_smaller_tile(settings: RunSettings) -> Iterator[Kind]:
    """A kernel that drops its bounds checks on whole tiles may test for them with the wrong tile."""
    thin = {"head_size": plainest_head_size(settings.supports), **ALONE, **COUNTING}
    for length in (48, 96, 160, 192, 320, 384, 640, 768) if settings.foreign else (48, 96, 192):
        yield Kind(
            f"{length} keys", thin | {"queries": one(16, 64), "keys": length, "scores": "below zero"}, minor=True
        )
        yield Kind(f"{length} queries", thin | {"queries": length, "keys": one(16, 64)}, ("cross",), minor=True)
        if length < 400:
            pins = thin | {"queries": SAME, "keys": length, "causal": True}
            yield Kind(f"causal, length {length}", pins, ("causal",), minor=True)


def size_kinds(settings: RunSettings) -> Iterator[Kind]:
    declared = settings.supports.head_sizes
    sizes = declared or COMMON_HEAD_SIZES + OTHER_HEAD_SIZES
    short = {"queries": between(5, 20), "keys": between(5, 20), "batch": 1, "causal": st.booleans()}
    for size in sorted({*sizes[:: 1 + len(sizes) // 32], sizes[-1]}):
        pins, common = short | {"head_size": size}, size in COMMON_HEAD_SIZES or len(sizes) < 9
        yield Kind(f"head size {size}", pins, each_dtype=common, minor=size not in (1, 24, 80, 96, 128, 256))
        if size in (64, 128, 256):  # each of these has tiles of its own
            pins = {"head_size": size, "queries": SAME, "keys": between(130, 150), "causal": True, **ALONE}
            yield Kind(f"head size {size} over several tiles", pins, minor=True)
    ordered = sorted(sizes)
    low, high = one(*ordered[: len(ordered) // 2 or 1]), one(*ordered[len(ordered) // 2 :])
    yield Kind("narrow values", short | {"head_size": high, "value_size": low}, ("value_size",), each_dtype=True)
    yield Kind("wide values", short | {"head_size": low, "value_size": high}, ("value_size",), each_dtype=True)
    tiny = {"queries": between(2, 5), "keys": between(2, 5), "head_size": plainest_head_size(settings.supports)}
    yield Kind(
        "many heads", tiny | {"batch": 1, "key_heads": one(33, 40, 65, 71) if settings.foreign else 9}, minor=True
    )
    yield Kind("many items", tiny | {"batch": one(17, 33, 65) if settings.foreign else 5, "key_heads": 3}, minor=True)
    crowded = tiny | {
        "batch": 9 if settings.foreign else 3,
        "key_heads": 17 if settings.foreign else 3,
        "mask": "random",
    }
    yield Kind("many items and heads, each with a mask", crowded | {"bias": one("", "normal")}, ("hiding",), minor=True)
    size = plainest_head_size(settings.supports, 4)
    equal = {"batch": min(size, 4), "key_heads": min(size, 4), "queries": size, "keys": size, "head_size": size}
    yield Kind("all sizes equal", equal | {"mask": "random"}, minor=True)
    for axis in ("batch", "key_heads"):
        wide = {
            **ALONE,
            axis: PAST_GRID_LIMIT,
            "queries": 1,
            "keys": 1,
            "head_size": plainest_head_size(settings.supports, 1),
        }
        yield Kind(f"{axis} past a grid's limit", wide | {"plan": ()}, ("huge",))


def head_and_rank_kinds(settings: RunSettings) -> Iterator[Kind]:
    pins: dict[str, Any]
    short = {"queries": between(2, 12), "keys": between(3, 12)}
    yield Kind("3 query heads to each of 2", short | {"key_heads": 2, "group": 3}, ("gqa",), each_dtype=True)
    for key_heads, group in ((2, 2), (3, 2), (1, 5), (2, 4), (2, 8), (3, 7)):
        pins = short | {"key_heads": key_heads, "group": group, "batch": 2 if settings.foreign else 1}
        yield Kind(f"{group} query heads to each of {key_heads}", pins, ("gqa",), minor=True)
    # A group's heads may share a tile, or one pass of a reduction, which these overfill.
    for group in (12, 16, 33, 71) if settings.foreign else (17,):
        for name, queries, needs in (("one query", 1, ("cross",)), ("a few queries", between(2, 5), ())):
            pins = {"queries": queries, "keys": between(3, 12), "batch": 1, "group": group}
            pins |= {"key_heads": 2 if group < 17 else 1, "head_size": plainest_head_size(settings.supports)}
            yield Kind(f"{group} heads in a group, {name}", pins, ("gqa", *needs), minor=True)
    grouped = short | {"key_heads": 2, "group": one(2, 3)}
    for name, pins, needs in (
        ("causal", {"causal": True}, ("causal",)),
        ("a mask for each", {"mask": "random"}, ("hiding",)),
        ("a bias for each", {"bias": "normal", "mask_axes": one("bhqk", "1hqk")}, ("bias",)),
        (
            "one query",
            {"queries": 1, "keys": between(70, 140), "batch": 2, "mask": one("", "left padding")},
            ("cross",),
        ),
        ("other value heads", {"group": 3, "value_heads": one(1, 3, 6)}, ("ranks",)),
        ("of one", {"group": 1, "enable_gqa": True}, ()),
    ):
        yield Kind(f"grouped heads, {name}", grouped | pins, ("gqa", *needs), minor=name != "one query")
    for axes in _LEADING_AXES:
        hiding = {"mask": one("", "random"), "mask_axes": one("bhqk", "qk", "obhqk", "o11qk"), "causal": st.booleans()}
        pins = short | hiding | {"axes": axes, "batch": 3 if settings.foreign else 2, "key_heads": 2}
        yield Kind(f"leading axes {axes}", pins, ("ranks",), minor=axes not in _LEADING_AXES[:2])
    for axes in (("h",) * 3, ("obh",) * 3):
        yield Kind(f"grouped, leading axes {axes}", grouped | {"axes": axes}, ("ranks", "gqa"), minor=True)


def layout_kinds(settings: RunSettings) -> Iterator[Kind]:
    pins: dict[str, Any]
    apart = {"batch": 2, "key_heads": 3 if settings.foreign else 2, "queries": between(3, 12), "keys": between(3, 12)}
    masked = {"mask": "random", "mask_as": one("boolean", "-inf"), "bias": one("", "normal")}
    for kind in ("transposed", "sliced", "strided", "broadcast", "misaligned"):
        every = {f"{operand}_layout": layouts_of_kind(4, kind) for operand in OPERANDS}
        yield Kind(f"all {kind}", apart | masked | every, (kind,), each_dtype=kind == "misaligned")
        for name, pins, needs in _each_tensor(layouts_of_kind(4, kind)):
            yield Kind(f"{kind} {name}", apart | pins, (kind, *needs), minor=True)
    for name, layout, need in (
        ("(B, L, H, D) storage", Layout(order=(0, 2, 1, 3)), "transposed"),
        ("(B, H, D, L) storage", Layout(order=(0, 1, 3, 2)), "strided"),
        ("every other element", Layout(step=2), "strided"),
        ("a slice of a longer cache", Layout(gaps=(0, 0, 5, 0)), "sliced"),
        *((f"stride 0 on axis {axis}", Layout(repeated=axis), "broadcast") for axis in (0, 1)),
    ):
        pins = apart | masked | {f"{operand}_layout": layout for operand in OPERANDS}
        yield Kind(name, pins, (need,), minor=need != "transposed")
    yield Kind("upstream with all strides 0", {"upstream": "one number"}, ("gradients", "broadcast"))
    # With 5 indices or more, the stride fits 32 bits with room to spare, and the last offset does not.
    for axis in range(4):
        sizes = {"batch": 5 if axis == 0 else 1, "key_heads": 5 if axis == 1 else 1}
        square = {"keys": one(5, 35) if axis > 1 else 5, "queries": SAME}
        strided = ("strided",) if axis == 3 else ()
        for name, pins, needs in _each_tensor(Layout(huge=axis)):
            yield Kind(f"{name} past 2**31 on axis {axis}", sizes | square | pins, ("huge", *needs, *strided))


def _each_tensor(layout: Any) -> Iterator[tuple[str, dict[str, Any], tuple[str, ...]]]:
    """The name of each tensor of a call, the pins that give it alone that layout, and what those need."""
    for name in ("q", "k", "v"):
        yield name, {f"{name}_layout": layout}, ()
    yield "mask", {"mask_layout": layout, "mask": "random"}, ("mask",)
    yield "bias", {"mask_layout": layout, "bias": "normal"}, ("bias",)
    yield "upstream", {"upstream_layout": layout}, ("gradients",)
