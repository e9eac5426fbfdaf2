"""Strata for what only rudnn's own functions have."""

from collections.abc import Iterator
from itertools import product

from hypothesis import strategies as st

from rudnn_conformance._cases.strategies import between, layouts, lengths, plans
from rudnn_conformance._operations.attention.masks import PATTERNS
from rudnn_conformance._operations.attention.strata.fields import ALONE, COUNTING, HALF_TYPES, SAME, one
from rudnn_conformance._operations.attention.strata.shapes import BY_TOKEN
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import Layout

_ALIGN = one("upper_left", "lower_right")
_SIDE = one(None, 0, 1, 5, 15, 16, 17, 33)
_SMALLEST_TILES = plans(rows=(16,), cols=(16,), descriptors=(0, 1), stages=(2,))
_UNEVEN_TILES = st.one_of(*(plans(rows=(rows,), cols=(48 - rows,), stages=(2,)) for rows in (16, 32)))
_SPLITS = plans(cols=(16, 32), splits=(2, 3, 5, 8), pack_heads=(1, 0), descriptors=(0, 1), stages=(2,))
_SCORING = {
    "causal": st.booleans(),
    "align": _ALIGN,
    "window": st.one_of(st.none(), st.tuples(_SIDE, _SIDE)),
    "scale": one(None, 0.4, -0.2),
    "softcap": one(None, None, 2.0),
    "alibi": one("", "", "h", "bh"),
    "sinks": one("", "normal"),
    "lse": one("", "returned", "differentiated"),
    "group": one(1, 2),
    "head_size": one(16, 8, 24, 40, 64),
    "value_size": one(None, None, 5, 32),
}
_EVERY_OPTION = {"causal": True, "window": (9, None), "softcap": 2.0, "alibi": "bh", "sinks": "normal", "scale": 0.4}
_BEHIND_WINDOW = {"unseen_nan": True, "align": "lower_right", "window": st.tuples(one(3, 0, 5), one(0, None))}
_PAST_REACH = {"unseen_nan": True, "align": "upper_left", "causal": st.booleans(), "window": one((None, 2), (4, 0))}
_UNSEEN = {"behind the window": _BEHIND_WINDOW, "past the last query's reach": _PAST_REACH}
_DENSE_LAYOUTS = ("contiguous", "transposed", "sliced", "strided", "misaligned")  # stride 0 would spread the NaNs


def option_specs() -> Iterator[StratumSpec]:
    tiled = ALONE | COUNTING | {"queries": between(35, 48), "keys": between(49, 64), "plan": _SMALLEST_TILES}
    for align, causal in product(("upper_left", "lower_right"), (True, False)):
        fields = tiled | {"align": align, "causal": causal, "window": st.tuples(one(1, 0, 15, 16, 17), one(0, 1, 16))}
        yield StratumSpec(f"window, {align}, causal {causal}", fields)
    yield StratumSpec("window on one side", tiled | {"align": _ALIGN, "window": one((None, 3), (3, None), (2**31, 0))})
    lower = {"causal": True, "align": "lower_right", "lse": "returned"}
    yield StratumSpec("lower right", tiled | lower | {"plan": _UNEVEN_TILES})
    fields = tiled | lower | {"queries": between(49, 64), "keys": between(2, 20)}
    yield StratumSpec("lower right, with empty rows", fields)
    long = {"queries": between(129, 140), "keys": between(1025, 1100), "plan": (), "window": (200, None)}
    yield StratumSpec("several query tiles past 1,024 keys", ALONE | COUNTING | lower | long)
    for regime in ("ragged", "some zero", "out of range"):
        fields = _SCORING | {"key_lengths": regime, "batch": 2, "key_heads": 1, "group": 1}
        yield StratumSpec(f"key lengths: {regime}", fields)
    fields = lower | {"key_lengths": "ragged", "batch": 2, "key_heads": 1, "bias": "normal"}
    yield StratumSpec("key lengths, lower right", fields)
    yield StratumSpec("softcap", {"softcap": one(5.0, 0.5), "bias": one("", "normal"), "lse": "returned"})
    # Many of these scores are hundreds of times the cap, where a tanh built from exp overflows.
    fields = {"softcap": one(1.0, 3.0), "scores": "in the thousands", "dtype": "float32"}
    yield StratumSpec("softcap of huge scores", fields)
    for form in ("-inf", "lowest"):
        rows = {"mask": "random", "mask_as": form, "empty_rows": True, "lse": "returned", "key_heads": 1}
        for name, value in (("softcap", 1.0), ("alibi", "h"), ("sinks", "normal")):
            yield StratumSpec(f"{name} beside rows of {form} bias", rows | {name: value})
    for axes in ("h", "bh"):
        fields = {"alibi": axes, "batch": len(axes), "key_heads": 1, "group": 2, "align": _ALIGN}
        yield StratumSpec(f"ALiBi on axes {axes}", fields)
    empty = {"mask": "random", "empty_rows": True, "lse": "differentiated"}
    yield StratumSpec("sinks, with empty rows", empty | {"sinks": "normal", "key_heads": 1, "group": 2, "batch": 2})
    yield StratumSpec("extreme sinks", {"sinks": "extreme", "key_heads": 3, "lse": "returned", "plan": ()})
    yield StratumSpec("sinks without keys", {"sinks": "normal", "keys": 0, "lse": "differentiated"})
    yield StratumSpec("gradient of the sinks alone", {"sinks": "normal", "gradients": ("sinks",)})
    yield StratumSpec("LSE, with empty rows", empty)
    yield StratumSpec("gradient through the LSE alone", {"lse": "differentiated alone", "bias": "normal"})
    yield StratumSpec("LSE of rows of the lowest value", empty | {"mask_as": "lowest", "lse": "returned"})
    fields = {"mask": "random", "mask_axes": "b1qk", "bias": "normal", "bias_axes": "h1k", "causal": True}
    yield StratumSpec("mask, bias and causal", fields)
    strided = {"small_layout": Layout(step=2), "key_lengths": "ragged", "batch": 2, "key_heads": 2, "keys": 9}
    yield StratumSpec("strided lengths, slopes and sinks", _EVERY_OPTION | strided)
    dropout = {"dropout_p": 0.5, "queries": between(17, 24), "keys": between(17, 32), "head_size": 32}
    yield StratumSpec("dropout", dropout | {"batch": 2, "key_heads": 1, "lse": "differentiated"})
    everything = _EVERY_OPTION | empty | {"bias": "normal", "key_lengths": "ragged", "align": "lower_right"}
    yield StratumSpec("every option", everything | {"dropout_p": 0.3, "head_size": 40, "key_heads": 1, "group": 2})
    hiding = {"mask": one("", *PATTERNS), "bias": one("", "normal")}
    hiding |= {"key_lengths": one("", "ragged"), "empty_rows": st.booleans()}
    placed = {f"{name}_layout": layouts(4, _DENSE_LAYOUTS) for name in ("q", "k", "v", "mask", "upstream")}
    yield StratumSpec("mixed", _SCORING | hiding | placed | {"key_heads": 1}, count=4)
    cache = ALONE | {"queries": between(3, 7), "keys": between(30, 31)}
    for where, unseen in _UNSEEN.items():
        yield StratumSpec(f"NaN {where}", cache | unseen | {"plan": plans(rows=(16,), cols=(16,), descriptors=(1,))})
        others = {"batch": 2, "key_lengths": "ragged", "softcap": 2.0, "bias": "normal", "mask_axes": "qk"}
        yield StratumSpec(f"NaN {where}, with other options", cache | unseen | others)
    # Each case of a wide head compiles four or five slow kernels on a GPU, so there are few.
    wide = ALONE | {"queries": between(65, 70), "keys": between(65, 70), "scores": "normal", "plan": ()}
    yield StratumSpec("head size 512", wide | {"head_size": 512, "causal": True}, dtypes=HALF_TYPES)
    fields = wide | _EVERY_OPTION | {"head_size": one(257, 320, 511), "value_size": one(None, 264, 64), "group": 2}
    yield StratumSpec("wide heads, with every option", fields | {"queries": 20, "bias": "normal", "mask_axes": "qk"})


def mask_tile_specs() -> Iterator[StratumSpec]:
    packed = plans(rows=(16, 32), cols=(16, 32), pack_mask=(1,), descriptors=(0, 1), stages=(2,))
    sized = ALONE | COUNTING | {"queries": between(33, 48), "keys": between(65, 96), "plan": packed}
    for pattern in PATTERNS:
        fields = sized | {"mask": pattern, "prepared": pattern != "documents", "empty_rows": pattern == "nothing"}
        yield StratumSpec(f"prepared: {pattern}", fields)
    # A window of over two tiles, and no multiple of one, has hidden, partial and interior tiles in each row of them.
    wide = {"queries": between(60, 64), "keys": between(81, 96), "window": st.tuples(between(34, 46), between(18, 30))}
    yield StratumSpec("tiles of a wide window", sized | wide | {"plan": _SMALLEST_TILES, "align": _ALIGN})
    yield StratumSpec("tiles of a wide window and a mask", sized | wide | {"mask": "holes", "prepared": True})
    large = {"queries": between(129, 150), "keys": between(257, 300), "plan": (), "prepared": True}
    fields = sized | large | {"mask": one("left padding", "right padding")}
    yield StratumSpec("empty and full tiles of the shipped size", fields)
    small = {"mask": "random", "prepared": True, "queries": between(2, 17), "keys": between(30, 40), "plan": ()}
    for axes in ("b1qk", "1hqk", "b11k", "bhq1", "qk", "k"):
        fields = small | {"mask_axes": axes, "batch": 2, "key_heads": 1, "group": 2, "empty_rows": True}
        yield StratumSpec(f"prepared on axes {axes}", fields)
    yield StratumSpec("prepared from any layout", small | {"mask_layout": layouts(4, (*_DENSE_LAYOUTS, "broadcast"))})
    fields = sized | _SCORING | {"mask": "tiles", "prepared": True, "key_lengths": "ragged"}
    yield StratumSpec("prepared, with other options", fields)


def decode_specs() -> Iterator[StratumSpec]:
    step = {"queries": 1, "keys": lengths(70, 160), "key_heads": 1, "group": one(4, 3, 1), "plan": _SPLITS}
    step |= {"gradients": (), "lse": "returned", "values": one("identity", "normal")}
    yield StratumSpec("split keys", step | {"key_heads": 2})
    yield StratumSpec("more splits than tiles", step | {"keys": between(1, 20)})
    yield StratumSpec("ragged lengths", step | {"batch": 2, "key_lengths": one("ragged", "some zero")})
    few = {"queries": between(2, 7), "causal": True, "align": "lower_right", "window": one(None, (20, 0))}
    yield StratumSpec("a few causal queries", step | few)
    fields = step | {"queries": 2, "mask": "tiles", "bias": "normal", "empty_rows": True}
    yield StratumSpec("a mask and bias for each head", fields)
    yield StratumSpec("every option", step | _EVERY_OPTION | {"align": "lower_right", "queries": between(1, 3)})
    yield StratumSpec("splits far apart", step | {"scores": one("cliff", "levels", "all negative"), "group": 4})
    lowest = {"mask": "nothing", "mask_as": "lowest", "empty_rows": True, "keys": one(70, 81, 100)}
    yield StratumSpec("splits of a row of the lowest value", step | lowest | {"dtype": one("float32", "bfloat16")})
    fields = step | {"keys": between(40, 64), "group": 2, "gradients": ("q", "k", "v")}
    yield StratumSpec("gradients of a split call", fields)
    fields = step | {"group": one(17, 20), "keys": 33, "plan": plans(rows=(16,), pack_heads=(1,))}
    yield StratumSpec("a group larger than a tile", fields)
    fields = step | {"keys": between(2049, 2200), "group": 4, "head_size": one(64, 128), "plan": ()}
    yield StratumSpec("a long cache", fields)
    yield StratumSpec("dropout", step | {"dropout_p": 0.5, "keys": between(40, 64), "head_size": 64, "group": 2})
    yield StratumSpec("mixed", step | _SCORING | {"queries": between(1, 5), "key_lengths": one("", "ragged")}, count=2)
    fields = step | _BEHIND_WINDOW | {"queries": between(1, 3), "keys": between(74, 79)}
    yield StratumSpec("NaN behind the window", fields)
    yield StratumSpec("head size 512", step | {"head_size": 512, "keys": between(257, 300), "group": 4, "plan": ()})


def varlen_specs() -> Iterator[StratumSpec]:
    packed = {"batch": 3, "key_heads": 1, "queries": lengths(3, 33), "keys": lengths(3, 33), "lse": "returned"}
    tiled = packed | COUNTING | {"batch": 2, "keys": between(33, 48), "plan": _SMALLEST_TILES}
    yield StratumSpec("causal self-attention", tiled | {"sequences": "same", "queries": SAME, "causal": True})
    yield StratumSpec("lower right", packed | {"causal": True, "align": "lower_right", "group": 2, "batch": 2})
    yield StratumSpec("empty sequences", packed | {"sequences": "some empty", "batch": 4, "sinks": one("", "normal")})
    yield StratumSpec("strided lengths", packed | {"small_layout": Layout(step=2), "batch": 2})
    yield StratumSpec("tokens past the last sequence", packed | {"spare_tokens": between(1, 20), "batch": 2})
    yield StratumSpec("lengths out of range", packed | {"sequences": "out of range", "batch": 2})
    yield StratumSpec("lengths in disorder", packed | {"sequences": "disordered", "causal": st.booleans()})
    everything = _EVERY_OPTION | {"align": _ALIGN, "lse": "differentiated", "dropout_p": 0.3, "head_size": 64}
    yield StratumSpec("every option", packed | everything | {"batch": 2, "keys": between(17, 32), "group": 2})
    yield StratumSpec("a long sequence", packed | COUNTING | {"batch": 2, "queries": 140, "keys": 300, "plan": ()})
    for name in "qk":
        fields = packed | {"batch": 2, "queries": 9, "keys": 9, f"{name}_layout": Layout(huge=0)}
        yield StratumSpec(f"{name} tokens past 2**31", fields, ("huge",))
    placed = {f"{name}_layout": layouts(3, _DENSE_LAYOUTS) for name in ("q", "k", "v", "upstream")}
    yield StratumSpec("mixed", packed | _SCORING | placed | {"batch": 2}, count=2)
    hint = one(1, 0, 16)
    stale = {"queries": between(33, 40), "keys": between(33, 40), "max_seqlens": st.tuples(hint, hint)}
    yield StratumSpec("max_seqlen too small", tiled | stale | {"causal": st.booleans(), "align": _ALIGN})
    shared_tiles = {"group": 3, "plan": (), "gradients": (), "sequences": "some empty", "batch": 6}
    yield StratumSpec("max_seqlen too small, for heads that share a tile", packed | stale | shared_tiles)
    for where, unseen in _UNSEEN.items():
        fields = packed | unseen | {"batch": 2, "queries": between(3, 7), "keys": between(30, 31)}
        yield StratumSpec(f"NaN {where}", fields)
    yield StratumSpec("head size 512", packed | {"head_size": 512, "batch": 2, "scores": "normal", "plan": ()})


def paged_specs() -> Iterator[StratumSpec]:
    step = {"batch": 2, "key_heads": 1, "group": one(2, 1, 3), "queries": 1, "keys": lengths(40, 100), "gradients": ()}
    step |= {"key_lengths": "ragged", "causal": True, "align": "lower_right", "lse": "returned", "values": "identity"}
    for size in (16, 32, 64, 256):
        fields = step | {"page_size": size, "keys": between(size + 1, size + 90), "plan": ()}
        yield StratumSpec(f"pages of {size}", fields)
    yield StratumSpec("pages larger than a tile", step | {"page_size": one(32, 64), "key_heads": 2, "plan": _SPLITS})
    fields = step | {"queries": between(17, 33), "keys": between(34, 48), "group": 1, "align": _ALIGN}
    yield StratumSpec("a causal prefill", fields)
    yield StratumSpec("shared pages", step | {"pages": "shared", "key_lengths": "some zero", "batch": 3})
    yield StratumSpec("an item of length 0", step | {"key_lengths": "some zero"})
    for name, layout in (("every other element", Layout(step=2)), ("offset", Layout(offset=1))):
        fields = {f"{tensor}_layout": layout for tensor in ("q", "k", "v", "small")}
        yield StratumSpec(f"all tensors: {name}", step | fields | {"keys": between(70, 100), "batch": 3})
    heads_first = {f"{name}_layout": Layout(order=BY_TOKEN) for name in "kv"}
    yield StratumSpec("caches stored head by head", step | heads_first | {"key_heads": 2})
    yield StratumSpec("page numbers out of range", step | {"pages": "out of range"})
    fields = step | {"key_lengths": "out of range", "batch": 3, "keys": between(20, 50)}
    yield StratumSpec("lengths out of range", fields)
    yield StratumSpec("every option", step | _EVERY_OPTION | {"queries": between(1, 3)})
    for name in ("k", "v"):
        yield StratumSpec(f"{name} pages past 2**31", step | {f"{name}_layout": Layout(huge=0), "keys": 40}, ("huge",))
    placed = {f"{name}_layout": layouts(4, _DENSE_LAYOUTS) for name in "qkv"}
    yield StratumSpec("mixed", step | _SCORING | placed | {"queries": between(1, 5)}, count=2)
    for where, unseen in _UNSEEN.items():
        fields = step | unseen | {"pages": "freed", "batch": 3, "queries": between(1, 3)}
        yield StratumSpec(f"freed pages {where}", fields)
    missing = {"pages": "one missing", "window": one(None, (20, 0)), "sinks": one("", "normal")}
    yield StratumSpec("one page missing", step | missing | {"plan": ()})
    yield StratumSpec("one page missing, with split keys", step | missing | {"plan": _SPLITS})
    for size in (1, 3, 24):
        yield StratumSpec(f"pages of {size}", step | {"page_size": size, "plan": st.one_of(st.just(()), _SPLITS)})
    yield from _ragged_paged_specs(step)
    yield from _float8_specs(step | {"key_heads": 2, "group": 2, "keys": between(40, 70), "plan": ()})
    yield from _latent_specs(step | {"latent": True, "scores": "normal", "values": "normal", "plan": ()})


def _float8_specs(step: Fields) -> Iterator[StratumSpec]:
    ragged = {"ragged": "uneven", "queries": between(3, 12), "page_size": one(1, 3, 24)}
    for kind in ("e4m3", "e5m2"):
        base = StratumSpec(f"{kind} caches", step | {"float8": kind, "head_size": 64}, dtypes=HALF_TYPES)
        yield base  # the next two compile the same kernel, in each type
        yield base | StratumSpec("subnormals", {"cache_range": "subnormal", "values": "normal"})
        yield base | StratumSpec("every number", {"cache_range": "every number", "keys": 1, "batch": 3})
        scales = {"cache_scales": one("signed", "one", "k by head", "v by head"), "small_layout": Layout(step=2)}
        yield base | StratumSpec("ragged, with every option", ragged | _EVERY_OPTION | scales | {"plan": _SPLITS})
    either = StratumSpec("float8 caches", step | {"float8": one("e4m3", "e5m2")}, dtypes=HALF_TYPES)
    yield either | StratumSpec("signed scales", {"cache_scales": "signed", "keys": between(1025, 1100), "batch": 1})
    placed = {f"{name}_layout": layouts(4, _DENSE_LAYOUTS) for name in "kv"} | {"head_size": one(24, 7, 40)}
    yield either | StratumSpec("no scales, in any layout", placed | _BEHIND_WINDOW | {"cache_scales": "none"})
    prompt = {"queries": between(65, 80), "keys": between(129, 150), "batch": 1, "group": 1}
    yield either | StratumSpec("a chunk of a prompt", prompt | {"scores": one("steep", "large q", "large k")})


def _latent_specs(step: Fields) -> Iterator[StratumSpec]:
    latent = step | {"head_size": 576, "group": 16, "page_size": 64, "keys": between(257, 300)}
    yield StratumSpec("a latent cache", latent)
    tall = {"batch": 1, "group": 40, "queries": 2, "keys": between(140, 190), "causal": True, "window": (100, 0)}
    yield StratumSpec("a latent cache, with more rows than a tile", latent | tall, dtypes=HALF_TYPES)
    fields = latent | _EVERY_OPTION | _BEHIND_WINDOW | {"ragged": "uneven", "queries": 3, "keys": between(70, 90)}
    yield StratumSpec("a latent cache in float8, with every option", fields | {"float8": "e4m3"}, dtypes=HALF_TYPES)
    small = {"head_size": one(48, 40, 33, 32), "value_size": one(32, 24), "key_heads": 2, "queries": between(1, 3)}
    yield StratumSpec("a narrow latent cache", step | small | _BEHIND_WINDOW | {"plan": _SPLITS})
    apart = {"latent": False, "head_size": one(576, 513, 530), "group": 2, "keys": between(40, 70)}
    yield StratumSpec("keys past 512 channels, with values of their own", latent | apart)


def _ragged_paged_specs(step: Fields) -> Iterator[StratumSpec]:
    ragged = step | {"ragged": "uneven", "batch": 3, "queries": between(3, 12), "keys": between(33, 60)}
    ragged |= {"page_size": one(1, 3, 16, 24), "group": one(2, 1), "plan": ()}
    each_option: dict[str, Fields] = {
        "a window": _BEHIND_WINDOW | {"causal": st.booleans(), "pages": "freed"},
        "softcap and grouped heads": {"softcap": 2.0, "group": 3, "key_heads": 2, "batch": 2},
        "ALiBi and sinks": {"alibi": "bh", "sinks": "normal", "group": 2},
        "split keys": {"plan": _SPLITS, "batch": 2, "key_heads": 2, "group": 1, "lse": one("returned", "")},
    }
    for size, (name, fields) in product((1, 3, 24), each_option.items()):
        yield StratumSpec(f"ragged, pages of {size}, {name}", ragged | fields | {"page_size": size})
    chunk = {"ragged": "decoding", "queries": between(33, 48), "keys": between(49, 64), "group": 1}
    yield StratumSpec("ragged: a prefill chunk beside decoding", ragged | chunk | {"plan": _UNEVEN_TILES})
    fields = ragged | chunk | {"queries": between(129, 140), "keys": between(260, 300)}
    yield StratumSpec("ragged: a long chunk", fields)
    yield StratumSpec("ragged: decoding alone", ragged | {"queries": 1, "keys": between(513, 600), "batch": 2})
    # An item without queries sees no page, so all of its pages are freed.
    yield StratumSpec("ragged: an item without queries", ragged | {"ragged": "some empty", "pages": "freed"})
    fields = ragged | {"key_lengths": "some zero", "queries": between(9, 12), "keys": between(2, 8)}
    yield StratumSpec("ragged: more queries than keys", fields)
    yield StratumSpec("ragged: upper left", ragged | _PAST_REACH | {"pages": "freed", "ragged": "decoding"})
    stale = {"max_seqlen_q": one(1, 0, 16), "group": 2, "batch": 4}
    yield StratumSpec("ragged: max_seqlen_q too small", ragged | chunk | stale)
    for name, plan in (("", ()), (", with split keys", _SPLITS)):
        fields = ragged | {"plan": plan, "batch": 2}
        spare = fields | {"spare_tokens": between(1, 20)}
        yield StratumSpec(f"ragged: tokens past the last item{name}", spare)
        yield StratumSpec(f"ragged: every option, and tokens past the last item{name}", spare | _EVERY_OPTION)
        missing = {"pages": "one missing", "window": one((20, 0), None), "sinks": one("", "normal")}
        yield StratumSpec(f"ragged: one page missing{name}", fields | missing)
    yield StratumSpec("ragged: offsets out of range", ragged | {"ragged": "out of range"})
    yield StratumSpec("ragged: offsets in disorder", ragged | {"ragged": "disordered"})
    yield StratumSpec("ragged: lengths out of range", ragged | {"key_lengths": "out of range"})
    yield StratumSpec("ragged: strided offsets", ragged | {"small_layout": Layout(step=2), "pages": "shared"})
    yield StratumSpec("ragged: q tokens past 2**31", ragged | {"q_layout": Layout(huge=0), "batch": 2}, ("huge",))
    placed = {f"{name}_layout": layouts(4, _DENSE_LAYOUTS) for name in "kv"}
    placed["q_layout"] = one(Layout(), Layout(step=2), Layout(offset=1))  # of any rank, as shrinking may drop `ragged`
    yield StratumSpec("ragged: mixed", ragged | _SCORING | placed, count=2)
