"""The strata for a function with the signature of torch's scaled_dot_product_attention.

Each aims at a kind of fault. All run in every profile, except that rudnn's own quick run samples the minor ones
and leaves out the shortcuts.
"""

from collections.abc import Iterator

from rudnn_conformance._operations.attention.strata import (
    hiding,
    hopper,
    serving,
    shapes,
    shortcuts,
    usage,
    values,
    workloads,
)
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_conformance.suite import RunSettings

_FAMILIES = (
    shapes.length_specs,
    shapes.split_specs,
    shapes.size_specs,
    hiding.causal_specs,
    hiding.mask_specs,
    hiding.bias_specs,
    values.regime_specs,
    shapes.head_and_rank_specs,
    shapes.layout_specs,
    usage.call_specs,
    values.statistical_specs,
    usage.mixed_specs,
    workloads.workload_specs,
    shortcuts.shortcut_specs,
    serving.serving_specs,
    hopper.sdpa_specs,
)


def sdpa_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    for family in _FAMILIES:
        yield from family(settings)
