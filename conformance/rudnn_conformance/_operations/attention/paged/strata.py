"""The strata for anyone's function on a paged cache. They hold valid input only."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product

from hypothesis import strategies as st

from rudnn_conformance._cases.strategies import layouts_of_kind
from rudnn_conformance._cases.supports import LARGEST_VALUES, Supports
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance._operations.attention.strata import fitting
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled
from rudnn_conformance._operations.attention.strata.declared import among, only_declared
from rudnn_conformance._operations.attention.strata.fields import (
    COUNTING,
    EVERY_SERVED,
    HALF_TYPES,
    head_size_near,
    one,
)
from rudnn_conformance._operations.attention.strata.shapes import BY_TOKEN
from rudnn_conformance._operations.attention.strata.stored import stored_specs
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec
from rudnn_conformance.suite import Layout, RunSettings, Stratum
from rudnn_conformance.suite.strategies import between

FEATURES: tuple[str, ...] = (
    "causal",
    "scale",
    "gqa",
    "value_size",
    "empty",
    "window",
    "softcap",
    "alibi",
    "sinks",
    "lse",
)
FEATURES += ("ragged", "float8_cache")

_PAGE_SIZES = (16, 1, 32, 3, 8, 24, 64, 2, 48, 128, 256, 528)  # unless some are declared. Most strata take the first 6
_RAGGED = StratumSpec("ragged", {"ragged": "uneven"}, ("ragged",))
_SERVED = {"window": one(None, (20, 0)), "softcap": one(None, 1.0), "alibi": one("", "h"), "sinks": one("", "heavy")}


def foreign_strata(settings: RunSettings) -> Iterator[Stratum]:
    fitting.require_sendable(settings.supports, (*FEATURES, "key_lengths"), "attention on a paged cache", paged=True)
    settings = among(FEATURES, settings, inherent=("cross", "key_lengths"))
    settings = replace(settings, supports=replace(settings.supports, gradients=False, align="lower_right"))
    sizes = settings.supports.page_sizes or _PAGE_SIZES
    either = chain(_page_specs(settings, sizes), stored_specs(settings, PagedCase, 4), _float8_specs(settings))
    either = chain(either, _latent_specs(settings))
    specs = chain(chain.from_iterable(map(_both_forms, either)), _ragged_specs(settings))
    if "ragged" in settings.supports.always:
        specs = chain([spec for spec in specs if "ragged" in spec.fields])
    paged = (_with_page_size(spec, sizes[:6]) for spec in specs)
    return attention_strata(paged, settings, PagedCase, partial(_valid, supports=settings.supports))


def _both_forms(spec: StratumSpec) -> Iterator[StratumSpec]:
    yield spec
    if "q_layout" not in spec.fields:  # ragged queries have one axis fewer
        yield replace(spec, each_dtype=False) | _RAGGED


def _with_page_size(spec: StratumSpec, sizes: Sequence[int]) -> StratumSpec:
    # A server caches each query's own key first. Only a spec that sets both lengths may ask for fewer keys.
    may_overhang = {"queries", "keys"} <= spec.fields.keys()
    return replace(spec, fields={"page_size": one(*sizes), "empty_rows": may_overhang} | spec.fields)


def _valid(case: PagedCase, supports: Supports) -> PagedCase:
    case = fitting.with_whole_lengths(only_declared(case, supports), supports, vary=True)
    case = fitting.with_few_queries(case, supports)
    case = _latent_if_too_wide(fitting.with_constant_features(case, supports), supports)
    if case.queries > case.keys and not (case.empty_rows and supports.empty_rows):
        case = replace(case, queries=case.keys)
    page_size = min(supports.page_sizes or (case.page_size,), key=lambda size: abs(size - case.page_size))
    return settled(replace(case, align="lower_right", page_size=page_size, key_lengths=case.key_lengths or "last full"))


def _latent_if_too_wide(case: PagedCase, supports: Supports) -> PagedCase:
    """Such a cache has one key head, if the function takes grouped heads at all."""
    if (size := max(case.head_size, case.value_size or 0)) <= LARGEST_VALUES:
        return case
    if "gqa" in supports.features:
        case = replace(case, key_heads=1, group=case.heads)
    return replace(case, head_size=size, value_size=LARGEST_VALUES, latent=True)


def _page_specs(settings: RunSettings, sizes: Sequence[int]) -> Iterator[StratumSpec]:
    step = COUNTING | {"batch": 3, "key_heads": 2, "group": one(2, 1), "queries": 1, "causal": st.booleans()}
    step |= {"head_size": head_size_near(settings, 16)}
    for size in sorted({*sizes[:: 1 + len(sizes) // 32], sizes[-1]}):
        several = step | {"page_size": size, "keys": between(2 * size + 40, 3 * size + 70)}
        yield StratumSpec(f"pages of {size}", several, each_dtype=True)
        yield StratumSpec(f"pages of {size}, lengths at their edges", several | {"key_lengths": "at edges"})
        chunk = {"queries": between(17, 40), "causal": True, "batch": 2, "key_heads": 1}
        yield StratumSpec(f"pages of {size}, a chunk of a prompt", several | chunk | _SERVED)
        for name, queries in (("decoding", between(1, 2)), ("a few queries", between(3, 9))):
            window = {"window": st.tuples(between(size // 2 + 1, size + 20), st.just(0)), "queries": queries}
            yield StratumSpec(f"pages of {size}, a window, {name}", several | window, ("window",))
        if size > 8:
            behind = {"page_size": size, "keys": 2 * size + 2, "window": st.tuples(between(3, 7), st.just(0))}
            yield StratumSpec(f"pages of {size}, a short window over their edge", step | behind, ("window",))
        # The last item fills a table that is no multiple of any tile, so a tile of keys reaches past its end.
        for count in (1, 3, 5):
            yield StratumSpec(f"{count} full pages of {size}", step | {"page_size": size, "keys": count * size})
    small = min(sizes, key=lambda size: abs(size - 16))
    several = step | {"page_size": small, "keys": between(6 * small + 1, 8 * small), "queries": one(1, 5)}
    for pages in ("shared", "in order", "almost in order", "in a wide table"):
        lengths = "full" if "order" in pages else "last full"
        yield StratumSpec(f"pages {pages}", several | {"pages": pages, "key_lengths": lengths}, each_dtype=True)
    fields = {"pages": "in a large pool", "page_size": min(sizes), "key_heads": 1, "keys": between(30, 60)}
    yield StratumSpec("pages in a large pool", step | fields)
    fields = {"page_size": min(sizes), "keys": min(300 * min(sizes), 5000), "batch": 2, "key_heads": 1}
    yield StratumSpec("hundreds of pages for an item", step | fields, each_dtype=True)
    yield StratumSpec("a slice of a wider table", several | {"small_layout": Layout(gaps=(0, 3))}, ("sliced",))
    for name, layout, need in (
        ("stored head by head", Layout(order=BY_TOKEN), "transposed"),
        ("with gaps between pages", Layout(gaps=(0, small, 0, 0)), "sliced"),
    ):
        yield StratumSpec(f"caches {name}", several | {"k_layout": layout, "v_layout": layout}, (need,))
    yield StratumSpec("table, lengths and caches overwritten", several | {"law": "overwrite"}, each_dtype=True)


def _ragged_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    mixed = COUNTING | {"batch": 4, "key_heads": 1, "group": one(2, 1, 3), "queries": between(34, 70)}
    mixed |= {"keys": between(90, 200), "head_size": head_size_near(settings, 16), "lse": one("", "returned")}
    base = StratumSpec("ragged", mixed, ("ragged",), each_dtype=True)
    for (name, ragged, needs), causal in product(
        (
            ("uneven chunks", "uneven", ()),
            ("a chunk beside decoding", "decoding", ()),
            ("an item without queries", "some empty", ("empty",)),
        ),
        (True, False),
    ):
        spec = base | StratumSpec(f"{name}, causal {causal}", {"ragged": ragged, "causal": causal}, needs)
        yield spec
        yield spec | StratumSpec("with other features", _SERVED | {"alibi": one("", "bh")})
    # Decoding items may go to a kernel of their own, which needs every feature too, and may split a long cache.
    beside = base | StratumSpec("a chunk beside decoding", {"ragged": "decoding", "causal": True})
    yield beside | StratumSpec("with every feature", EVERY_SERVED)
    long = {"batch": 2, "queries": between(17, 24), "keys": between(1100, 1300), "key_lengths": "full"}
    yield replace(beside, each_dtype=False) | StratumSpec("from long caches", long | {"values": "edges"})
    # A launcher may take the number of tokens as a sign that every item decodes, or has as many queries as the others.
    for name, queries, needs in (("one query", 2, ("empty",)), ("a few queries", between(3, 9), ())):
        fields: Fields = {"ragged": "equal on average", "queries": queries, "causal": True}
        yield base | StratumSpec(f"{name} on average", fields, needs)
    uneven = base | StratumSpec("uneven", {"ragged": "uneven", "causal": True})
    yield uneven | StratumSpec("new prompts beside cached ones", {"key_lengths": "far apart"})
    for group in (5, 7, 16, 20):  # a tile's rows are shared out among a group's heads
        fields = {"group": group, "queries": between(5, 20), "keys": between(21, 40)}
        yield replace(uneven, each_dtype=False) | StratumSpec(f"groups of {group}", fields, ("gqa",))
    small = {"queries": between(3, 12), "keys": between(20, 40), "key_heads": 2}
    for kind in ("transposed", "sliced", "strided", "broadcast", "misaligned"):
        yield uneven | StratumSpec(f"{kind} q", small | {"q_layout": layouts_of_kind(3, kind)}, (kind,))
    fields = small | {"q_layout": Layout(huge=0)}
    yield replace(uneven, each_dtype=False) | StratumSpec("q past 2**31", fields, ("huge",))


def _float8_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    step = {"batch": 2, "key_heads": 3, "group": one(2, 1), "queries": one(1, 3), "keys": between(40, 70)}
    step |= {"head_size": head_size_near(settings, 64), "values": "identity", "causal": st.booleans()}
    declared = settings.supports.head_sizes or (7, 16, 80, 128, 256)
    sizes = sorted({*declared[:: 1 + len(declared) // 8], declared[-1]})
    thin = {"batch": 1, "key_heads": 2, "head_size": head_size_near(settings, 16)}
    # Each of these may have a kernel of its own, which must find a grouped head's scales and apply them too.
    grouped = thin | {"group": 2, "queries": 1, "causal": True}
    paths = (
        StratumSpec("decoding", grouped | {"batch": 2}),
        StratumSpec("a long cache", grouped | {"keys": between(2100, 2300), "scores": "needle"}),
        StratumSpec("a chunk of a prompt", grouped | {"queries": between(66, 80), "keys": between(150, 200)}),
    )
    features = {"scale": 0.6, "softcap": 1.0, "alibi": "h", "sinks": "heavy", "lse": "returned", "scores": "channels"}
    served = StratumSpec("with other features", features)
    # Where a scale belongs among the steps from a product to a score shows only beside those steps.
    partners = (
        StratumSpec("a scale", {"scale": one(0.6, 0.07)}, ("scale",)),
        StratumSpec("softcap", {"softcap": 1.0}, ("softcap",)),
        StratumSpec("ALiBi", {"alibi": "h"}, ("alibi",)),
        StratumSpec("sinks", {"sinks": "heavy"}, ("sinks",)),
        StratumSpec("the LSE", {"lse": "returned"}, ("lse",)),
        StratumSpec("a window", {"window": (20, 0)}, ("window",)),
        StratumSpec("grouped heads", {"group": one(2, 4)}, ("gqa",)),
        *(StratumSpec(f"scales: {kind}", {"cache_scales": kind}) for kind in ("one", "k by head", "v by head")),
        StratumSpec("strided scales", {"small_layout": Layout(step=2)}, ("strided",)),
        StratumSpec("subnormals", {"cache_range": "subnormal", "scores": "channels", "values": "normal"}),
        StratumSpec("every number", {"cache_range": "every number", "keys": 1, "queries": 1, "batch": 6}),
        StratumSpec("steep scores", {"scores": "steep", "lse": "returned"}),
        StratumSpec("many weights", thin | {"queries": between(30, 40), "scores": "gentle", "key_heads": 6}),
        *(StratumSpec(f"scores: {scores}", {"scores": scores}) for scores in ("large q", "large k", "levels")),
        *(StratumSpec(f"{values} values", {"values": values}) for values in ("tiny", "largest")),
        *paths,
        *(path | served for path in paths),
        *(path | StratumSpec("a window", {"window": (20, 0), "scores": "channels"}, ("window",)) for path in paths),
        StratumSpec("overwritten", {"law": "overwrite"}),
        *(StratumSpec(f"head size {size}", {"head_size": size, "key_heads": 2}) for size in sizes),
        *(
            StratumSpec(f"{kind} caches", dict.fromkeys(("k_layout", "v_layout"), layouts_of_kind(4, kind)), (kind,))
            for kind in ("transposed", "sliced", "misaligned")
        ),
    )
    # Only FlashAttention's scales have an axis for the items.
    by_item = StratumSpec("scales: by item", {"cache_scales": "by item", "batch": 2})
    itemised = [by_item, *(path | by_item for path in paths)] if settings.supports.signature else []
    for kind in ("e4m3", "e5m2"):
        base = StratumSpec(f"{kind} caches", step | {"float8": kind}, ("float8_cache",), HALF_TYPES)
        yield replace(base, each_dtype=True)
        yield from (base | partner for partner in (*partners, *itemised))


def _latent_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    for size in settings.supports.head_sizes or ():
        if size > LARGEST_VALUES:
            fields = {"head_size": size, "batch": 2, "key_heads": 1, "queries": one(1, 2), "keys": between(70, 140)}
            base = StratumSpec(f"latent keys of {size}", fields | {"scores": "normal", "causal": st.booleans()})
            for heads in (16, 128):
                spec = base | StratumSpec(f"{heads} heads", {"group": heads, "queries": 1})
                yield replace(spec, each_dtype=True)
                yield spec | StratumSpec("two queries", {"queries": 2, "causal": True, "batch": 1, "lse": "returned"})
            yield base | StratumSpec("a long cache", {"group": 4, "batch": 1, "keys": between(2100, 2300)})
