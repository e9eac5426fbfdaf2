"""Strata about lengths, sizes, ranks and memory layouts."""

from collections.abc import Iterator
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases.strategies import PAST_GRID_LIMIT, between, layouts_of_kind, lengths
from rudnn_conformance._operations.attention.strata.fields import ALONE, COUNTING, SAME, head_size_near, one
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import Layout, RunSettings

BY_TOKEN = (0, 2, 1, 3)  # the order of axes in (B, L, H, D) storage
OPERANDS = ("q", "k", "v", "mask", "upstream")  # those with a layout; a bias takes the mask's
COMMON_HEAD_SIZES = (32, 64, 80, 96, 128, 256)
OTHER_HEAD_SIZES = (1, 2, 3, 7, 17, 24, 33, 40, 48, 65, 72, 100, 112, 120, 129, 160, 192, 224, 255)

_SCALAR_FEATURES = ("causal", "scale", "cross", "value_size", "window", "softcap", "lse")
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


def length_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields: Fields
    yield StratumSpec("plain", {"scores": "normal"}, each_dtype=True)
    yield StratumSpec("one key", {"keys": 1}, each_dtype=True)
    yield StratumSpec("one query", {"queries": 1, "keys": lengths(30, 300), **COUNTING}, ("cross",), each_dtype=True)
    tails = {"queries": SAME, "batch": 1, "key_heads": 2}
    yield StratumSpec("one past a tile", tails | {"keys": one(17, 33, 65), "values": "offset"}, each_dtype=True)
    for length in (1, 2, 63, 64, 127, 128, 129, 192, 256, 257, 512):
        yield StratumSpec(f"length {length}", {"queries": SAME, "keys": length, **ALONE, **COUNTING}, minor=True)
    yield from _multiples_of_a_smaller_tile(settings)
    # A padding key has the score 0, so it outweighs keys whose scores are all negative.
    for length in (15, 63, 65, 127, 255):
        fields = {"queries": 3, "keys": length, **ALONE, "scores": "below zero", "values": "offset"}
        yield StratumSpec(f"{length} keys below zero", fields, each_dtype=length in (63, 127), minor=length != 63)
    long = ALONE | COUNTING | {"queries": between(2, 9), "keys": between(1025, 1100)}
    yield StratumSpec("over 1,024 keys", long | {"head_size": head_size_near(settings, 128)}, each_dtype=True)
    for name, fields, need in (
        ("a mask", {"mask": "random"}, "hiding"),
        ("a bias", {"bias": "normal"}, "bias"),
        ("grouped heads", {"key_heads": 2, "group": 2, "head_size": head_size_near(settings, 16)}, "gqa"),
        ("several items", {"batch": 2, "queries": 1, "head_size": head_size_near(settings, 16)}, "cross"),
    ):
        yield StratumSpec(f"over 1,024 keys with {name}", long | fields, (need,), minor=True)
    tall = {"queries": between(1025, 1100), "keys": between(2, 20), **ALONE, "upstream": "identity"}
    yield StratumSpec("over 1,024 queries", tall, ("cross",), each_dtype=True, minor=True)
    for axis, needs in (("queries", ("cross",)), ("keys", ("cross", "empty_rows")), ("batch", ())):
        yield StratumSpec(f"no {axis}", {axis: 0, "causal": st.booleans()}, ("empty", *needs))
    yield StratumSpec("no queries or keys", {"queries": 0, "keys": 0}, ("empty",), minor=True)
    if settings.thorough or settings.device != "cpu":
        small = {"head_size": head_size_near(settings, 16), **ALONE}
        needles = {"queries": 7, "keys": between(4097, 4200), "scores": "needle"}
        yield StratumSpec("over 4,096 keys", small | needles, each_dtype="cross" in settings.supports.features)
        yield StratumSpec("over 4,096 queries", small | tall | {"queries": between(4097, 4200), "keys": 3}, ("cross",))
        fields = small | {"queries": 1, "keys": 66_000, "scores": "needle", "gradients": ()}
        yield StratumSpec("over 65,536 keys", fields, ("cross",))
        square = small | COUNTING | {"queries": SAME, "keys": between(2050, 2120), "causal": True}
        yield StratumSpec("long and square", square, each_dtype=True)


def split_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """A decoding kernel splits a long row among programs, most often at multiples of 256 or 512 keys."""
    if not settings.thorough:
        return
    step = ALONE | COUNTING | {"group": one(1, 2), "head_size": head_size_near(settings, 16), "gradients": ()}
    step |= {"values": "edges"}
    for keys in (1024, 1536):
        yield StratumSpec(f"one query, whole splits of {keys} keys", step | {"queries": 1, "keys": keys}, ("cross",))
    yield StratumSpec("one query, splits with a remainder", step | {"queries": 1, "keys": one(1031, 2055)}, ("cross",))
    # Aligned lower-right, the last split but one needs the mask too, and the first queries see nothing in the last.
    fields = step | {"queries": between(4, 8), "keys": one(1025, 1026), "causal": True}
    yield StratumSpec("a few queries on both sides of a split", fields, ("cross", "causal"))


def _multiples_of_a_smaller_tile(settings: RunSettings) -> Iterator[StratumSpec]:
    """A kernel that drops its bounds checks on whole tiles may test for them with the wrong tile."""
    thin = {"head_size": head_size_near(settings, 16), **ALONE, **COUNTING}
    for length in (48, 96, 160, 192, 320, 384, 640, 768) if settings.thorough else (48, 96, 192):
        fields = thin | {"queries": one(16, 64), "keys": length, "scores": "below zero"}
        yield StratumSpec(f"{length} keys", fields, minor=True)
        yield StratumSpec(f"{length} queries", thin | {"queries": length, "keys": one(16, 64)}, ("cross",), minor=True)
        if length < 400:
            fields = thin | {"queries": SAME, "keys": length, "causal": True}
            yield StratumSpec(f"causal, length {length}", fields, ("causal",), minor=True)


def size_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    declared = settings.supports.head_sizes
    sizes = declared or COMMON_HEAD_SIZES + OTHER_HEAD_SIZES
    short = {"queries": between(5, 20), "keys": between(5, 20), "batch": 1, "causal": st.booleans()}
    for size in sorted({*sizes[:: 1 + len(sizes) // 32], sizes[-1]}):
        fields, common = short | {"head_size": size}, size in COMMON_HEAD_SIZES or len(sizes) < 9
        yield StratumSpec(f"head size {size}", fields, each_dtype=common, minor=size not in (1, 24, 80, 96, 128, 256))
        if size in (64, 128) or size >= 256:  # each of these has tiles of its own
            fields = {"head_size": size, "queries": SAME, "keys": between(130, 150), "causal": True, **ALONE}
            yield StratumSpec(f"head size {size} over several tiles", fields, minor=True)
        if size > 256:  # such a head is often worked through in parts, and every channel must count
            fields = {"head_size": size, "scores": "normal", "queries": between(1, 2), "keys": between(300, 340)}
            yield StratumSpec(f"head size {size}, decoding", ALONE | fields | {"group": 4}, ("cross",), each_dtype=True)
    ordered = sorted(sizes)
    low, high = one(*ordered[: len(ordered) // 2 or 1]), one(*ordered[len(ordered) // 2 :])
    yield StratumSpec("narrow values", short | {"head_size": high, "value_size": low}, ("value_size",), each_dtype=True)
    yield StratumSpec("wide values", short | {"head_size": low, "value_size": high}, ("value_size",), each_dtype=True)
    tiny = {"queries": between(2, 5), "keys": between(2, 5), "head_size": head_size_near(settings, 16)}
    fields = tiny | {"batch": 1, "key_heads": one(33, 40, 65, 71) if settings.thorough else 9}
    yield StratumSpec("many heads", fields, minor=True)
    fields = tiny | {"batch": one(17, 33, 65) if settings.thorough else 5, "key_heads": 3}
    yield StratumSpec("many items", fields, minor=True)
    crowded = {"batch": 9, "key_heads": 17} if settings.thorough else {"batch": 3, "key_heads": 3}
    fields = tiny | crowded | {"mask": "random", "bias": one("", "normal")}
    yield StratumSpec("many items and heads, each with a mask", fields, ("hiding",), minor=True)
    size = head_size_near(settings, 4)
    equal = {"batch": min(size, 4), "key_heads": min(size, 4), "queries": size, "keys": size, "head_size": size}
    yield StratumSpec("all sizes equal", equal | {"mask": "random"}, minor=True)
    # So many items or heads fit in memory only if they are short, and only q, k and v can be sampled.
    is_bare = settings.supports.length_multiple == 1 and {*settings.supports.always} <= {*_SCALAR_FEATURES}
    for axis in ("batch", "key_heads") if is_bare else ():
        wide = {**ALONE, axis: PAST_GRID_LIMIT, "queries": 1, "keys": 1, "head_size": head_size_near(settings, 1)}
        yield StratumSpec(f"{axis} past a grid's limit", wide | {"plan": ()}, ("huge",))


def head_and_rank_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields: Fields
    short = {"queries": between(2, 12), "keys": between(3, 12)}
    yield StratumSpec("3 query heads to each of 2", short | {"key_heads": 2, "group": 3}, ("gqa",), each_dtype=True)
    for key_heads, group in ((2, 2), (3, 2), (1, 5), (2, 4), (2, 8), (3, 7)):
        fields = short | {"key_heads": key_heads, "group": group, "batch": 2 if settings.thorough else 1}
        yield StratumSpec(f"{group} query heads to each of {key_heads}", fields, ("gqa",), minor=True)
    # A group's heads may share a tile, or one pass of a reduction, which these overfill.
    for group in (12, 16, 33, 71) if settings.thorough else (17,):
        for name, queries, needs in (("one query", 1, ("cross",)), ("a few queries", between(2, 5), ())):
            fields = {"queries": queries, "keys": between(3, 12), "batch": 1, "group": group}
            fields |= {"key_heads": 2 if group < 17 else 1, "head_size": head_size_near(settings, 16)}
            yield StratumSpec(f"{group} heads in a group, {name}", fields, ("gqa", *needs), minor=True)
    if settings.thorough:  # a group's last tile is part full, and the next group's heads lie right behind it
        for name, queries, needs in (("one query", 1, ("cross",)), ("a few queries", between(2, 5), ())):
            fields = {"queries": queries, "keys": between(3, 12), "batch": 1, "key_heads": 2, "group": one(33, 35)}
            yield StratumSpec(f"two large groups, {name}", fields, ("gqa", *needs))
    grouped = short | {"key_heads": 2, "group": one(2, 3)}
    decoding = {"queries": 1, "keys": between(70, 140), "batch": 2, "mask": one("", "left padding")}
    for name, fields, needs in (
        ("causal", {"causal": True}, ("causal",)),
        ("a mask for each", {"mask": "random"}, ("hiding",)),
        ("a bias for each", {"bias": "normal", "mask_axes": one("bhqk", "1hqk")}, ("bias",)),
        ("one query", decoding, ("cross",)),
        ("other value heads", {"group": 3, "value_heads": one(1, 3, 6)}, ("ranks",)),
        ("of one", {"group": 1, "enable_gqa": True}, ()),
    ):
        yield StratumSpec(f"grouped heads, {name}", grouped | fields, ("gqa", *needs), minor=name != "one query")
    for axes in _LEADING_AXES:
        hiding = {"mask": one("", "random"), "mask_axes": one("bhqk", "qk", "obhqk", "o11qk"), "causal": st.booleans()}
        fields = short | hiding | {"axes": axes, "batch": 3 if settings.thorough else 2, "key_heads": 2}
        yield StratumSpec(f"leading axes {axes}", fields, ("ranks",), minor=axes not in _LEADING_AXES[:2])
    for axes in (("h",) * 3, ("obh",) * 3):
        yield StratumSpec(f"grouped, leading axes {axes}", grouped | {"axes": axes}, ("ranks", "gqa"), minor=True)


def layout_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    fields: Fields
    apart = {"batch": 2, "key_heads": 3 if settings.thorough else 2, "queries": between(3, 12), "keys": between(3, 12)}
    masked = {"mask": "random", "mask_as": one("boolean", "-inf"), "bias": one("", "normal")}
    for kind in ("transposed", "sliced", "strided", "broadcast", "misaligned"):
        every = {f"{operand}_layout": layouts_of_kind(4, kind) for operand in OPERANDS}
        yield StratumSpec(f"all {kind}", apart | masked | every, (kind,), each_dtype=kind == "misaligned")
        for tensor in _each_tensor(layouts_of_kind(4, kind)):
            yield StratumSpec(f"{kind} {tensor.name}", apart | tensor.fields, (kind, *tensor.needs), minor=True)
    for name, layout, need in (
        ("(B, L, H, D) storage", Layout(order=BY_TOKEN), "transposed"),
        ("(B, H, D, L) storage", Layout(order=(0, 1, 3, 2)), "strided"),
        ("every other element", Layout(step=2), "strided"),
        ("a slice of a longer cache", Layout(gaps=(0, 0, 5, 0)), "sliced"),
        *((f"stride 0 on axis {axis}", Layout(repeated=axis), "broadcast") for axis in (0, 1)),
    ):
        fields = apart | masked | {f"{operand}_layout": layout for operand in OPERANDS}
        yield StratumSpec(name, fields, (need,), minor=need != "transposed")
    yield StratumSpec("upstream with all strides 0", {"upstream": "one number"}, ("gradients", "broadcast"))
    # With 5 indices or more, the stride fits 32 bits with room to spare, and the last offset does not.
    for axis in range(4):
        sizes = {"batch": 5 if axis == 0 else 1, "key_heads": 5 if axis == 1 else 1}
        square = {"keys": one(5, 35) if axis > 1 else 5, "queries": SAME}
        strided = ("strided",) if axis == 3 else ()
        for tensor in _each_tensor(Layout(huge=axis)):
            name = f"{tensor.name} past 2**31 on axis {axis}"
            yield StratumSpec(name, sizes | square | tensor.fields, ("huge", *tensor.needs, *strided))


def _each_tensor(layout: Any) -> Iterator[StratumSpec]:
    """Each tensor of a call, alone in that layout."""
    for name in ("q", "k", "v"):
        yield StratumSpec(name, {f"{name}_layout": layout})
    yield StratumSpec("mask", {"mask_layout": layout, "mask": "random"}, ("mask",))
    yield StratumSpec("bias", {"mask_layout": layout, "bias": "normal"}, ("bias",))
    yield StratumSpec("upstream", {"upstream_layout": layout}, ("gradients",))
