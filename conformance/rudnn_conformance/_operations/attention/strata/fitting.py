"""Fit a case to a subject that declares `always`, `length_multiple` or `max_queries`."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._operations.attention import regimes
from rudnn_conformance._operations.attention.cases import AnyCase, AttentionCase, PagedCase

_MOST_SCORES = 2**21  # in a case whose lengths have grown, as long as it has items or heads to spare
_MOST_KEY_ELEMENTS = 2**20  # in a case that has heads in place of its queries


def require_sendable(supports: Supports, features: Collection[str], function: str, *, paged: bool = False) -> None:
    if supports.max_queries and not paged:
        raise ValueError(
            f"max_queries is for a paged cache, not {function}; raise NotImplementedError for a call instead"
        )
    for name in supports.always:
        if name not in features:
            raise ValueError(f"always got {name!r}, which {function} has no way to take")


def with_constant_features(case: AnyCase, supports: Supports) -> AnyCase:
    """Each that the case lacks gets a mild value, which leaves the case about what its stratum is about."""
    always = supports.always
    if "gqa" in always and case.group == 1:
        case = replace(case, group=2)
    if "value_size" in always and case.width == case.head_size:
        others = [size for size in supports.head_sizes or (16, 32) if size != case.head_size]
        case = replace(case, value_size=min(others, key=lambda size: abs(size - case.head_size)))
    if "scale" in always and case.scale is None:
        case = replace(case, scale=case.head_size**-0.5)
    if "bias" in always and not case.mask and not case.bias:
        case = replace(case, bias="normal")
    if "float8_cache" in always and isinstance(case, PagedCase) and not case.float8:
        case = replace(case, float8="e4m3")
    reach = max(case.queries, case.keys) + supports.length_multiple
    mild: dict[str, Any] = {"causal": True, "window": (reach, reach), "softcap": 50.0, "alibi": "h", "sinks": "normal"}
    mild |= {"lse": "returned", "ragged": "uneven"}
    # That law expects no weight to be hidden.
    hides = case.law != "independent dropout"
    mild |= {"mask": "most" if hides else "everything", "key_lengths": "last full" if hides else "full"}
    return replace(case, **{name: mild[name] for name in always if name in mild and not getattr(case, name)})


def with_whole_lengths(case: AnyCase, supports: Supports, *, vary: bool = False) -> AnyCase:
    """The longer of the two stays the longer. With `vary`, there is room for the items' lengths to differ."""
    if (unit := supports.length_multiple) == 1:
        return case
    least = 2 * unit if vary and case.batch > 1 else unit
    queries, keys = (length and max(_whole(length, unit), least) for length in (case.queries, case.keys))
    queries = unit if case.queries == 1 < case.keys else queries
    if "cross" not in supports.features:
        queries = keys
    elif queries == keys:
        queries, keys = queries + unit * (case.queries > case.keys), keys + unit * (case.keys > case.queries)
    most = max(_MOST_SCORES, _scores(case))
    case = replace(case, queries=queries, keys=keys)
    for name in ("batch", "key_heads") + ("group",) * (not getattr(case, "value_heads", None)):
        if (scores := _scores(case)) > most and (count := getattr(case, name)) > 2:
            fewer: dict[str, Any] = {name: max(2, count * most // scores)}
            case = replace(case, **fewer)
    return case


def with_few_queries(case: AnyCase, supports: Supports) -> AnyCase:
    """Heads stand in for the lost queries where rows differ in kind, or are samples of a statistic."""
    if not supports.max_queries or case.queries <= supports.max_queries:
        return case
    rows = min(math.prod(case.shape_of("bhq")), 64 if case.statistical else 24 * (case.scores in regimes.BY_ROW))
    case = replace(case, queries=supports.max_queries)
    wanted = math.ceil(rows / max(1, case.batch * case.group * case.queries))
    room = _MOST_KEY_ELEMENTS // max(1, case.batch * case.keys * case.head_size)
    return replace(case, key_heads=max(case.key_heads, min(wanted, room)))


def with_unequal_lengths(case: AnyCase, supports: Supports) -> AnyCase:
    """For a subject whose every call is `cross`. More keys never leave a row empty."""
    if "cross" in supports.always and case.queries == case.keys:
        return replace(case, keys=case.keys + supports.length_multiple)
    return case


def rounded_up(lengths: Any, unit: int) -> Any:
    """Of an integer or a tensor."""
    return (lengths + unit - 1) // unit * unit


def _whole(length: int, unit: int) -> int:
    """A kernel's tile may be as long as the unit, so a length that was to span several tiles spans several units."""
    if length % unit == 0:
        return length
    return max(rounded_up(length, unit), unit * (1 + (length > 64) + (length > 256)))


def _scores(case: AttentionCase) -> int:
    return math.prod(case.shape_of("bhqk"))
