"""The kinds of case for a function with the signature of torch's scaled_dot_product_attention.

Each aims at a kind of fault. All run in every profile, except that rudnn's own quick run samples the minor ones
and leaves out the shortcuts.
"""

from collections.abc import Iterator

from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._operations.attention.drawing import Kind
from rudnn_conformance._operations.attention.kinds import hiding, shapes, shortcuts, usage, values, workloads
from rudnn_conformance._operations.attention.kinds.values import tracked_cases

__all__ = ["sdpa_kinds", "tracked_cases"]

_FAMILIES = (
    shapes.length_kinds,
    shapes.size_kinds,
    hiding.causal_kinds,
    hiding.mask_kinds,
    hiding.bias_kinds,
    values.regime_kinds,
    shapes.head_and_rank_kinds,
    shapes.layout_kinds,
    usage.call_kinds,
    values.statistical_kinds,
    usage.mixed_kinds,
    workloads.workload_kinds,
    shortcuts.shortcut_kinds,
)


def sdpa_kinds(settings: RunSettings) -> Iterator[Kind]:
    for family in _FAMILIES:
        yield from family(settings)
