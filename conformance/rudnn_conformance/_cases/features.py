"""What a function was held to and never checked on. Features are named as a report shows them."""

from collections.abc import Collection

from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.supports import FEATURES, Supports


def head_size_feature(size: int) -> str:
    return f"head size {size}"


def page_size_feature(size: int) -> str:
    return f"page size {size}"


def layout_features(layout: Layout, rank: int) -> list[str]:
    innermost = layout.order[-1] if layout.order else rank - 1
    kinds = {
        "transposed": bool(layout.order) and innermost == rank - 1,
        "sliced": any(layout.gaps),
        "strided": layout.step != 1 or innermost != rank - 1,
        "broadcast": layout.repeated is not None,
        "misaligned": layout.offset != 0,
        "huge": layout.huge is not None,
    }
    return [f"{kind} layout" for kind, holds in kinds.items() if holds]


def expected_features(
    features: Collection[str], supports: Supports, sent: Collection[str], differentiable: bool = True
) -> dict[str, bool]:
    """Those that a function is held to, among its operation's `features`, and whether each was explicit."""
    # A run sends only a sample of a long list of head sizes.
    head_sizes = [name for name in map(head_size_feature, supports.head_sizes or ()) if name in sent]
    by_field = {
        "features": [name for name in features if name in supports.features],
        "gradients": ["gradients"] * (supports.gradients and differentiable),
        "dtypes": supports.dtypes,
        "head_sizes": head_sizes,
        "page_sizes": [name for name in map(page_size_feature, supports.page_sizes or ()) if name in sent],
        "layouts": [f"{kind} layout" for kind in supports.layouts if kind != "contiguous"],
    }
    its_own = dict.fromkeys((name for name in features if name not in FEATURES), False)  # cannot be declared
    declared = {name: field in supports.explicit for field, names in by_field.items() for name in names}
    return its_own | declared | dict.fromkeys(_ruled_out(features, supports), False)


def _ruled_out(features: Collection[str], supports: Supports) -> list[str]:
    """What `always`, `length_multiple` and `max_queries` keep from being sent."""
    calls = [f"calls without {name}" for name in supports.always if name in features]
    if most := supports.max_queries:
        calls.append(f"items with more than {most} {'query' if most == 1 else 'queries'}")
    multiple = supports.length_multiple
    return calls + [f"lengths that are not multiples of {multiple}"] * (multiple > 1)
