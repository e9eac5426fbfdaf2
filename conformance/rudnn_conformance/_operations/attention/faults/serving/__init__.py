"""The serving features' part in the fault study: on dense, packed and paged keys."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rudnn_conformance._cases.supports import FEATURES, LAYOUTS, Supports
from rudnn_conformance._judging.faults import Fault, Function, SeededFaults
from rudnn_conformance._operations.attention.faults.serving import correct, sound, table

_DECLARED = [name for name in FEATURES if name not in ("dropout", "ranks")]


def _seeded(
    title: str,
    function: Function,
    storage: Callable[..., Any],
    by_kind: Mapping[str, tuple[Fault, ...]],
    supports: Supports,
) -> SeededFaults:
    """Every form has the faults of the features, so each name starts with the form's title."""
    titled = {
        kind: tuple(replace(fault, name=f"{title}: {fault.name}") for fault in faults)
        for kind, faults in by_kind.items()
    }
    functions = {name: partial(storage, core) for name, core in correct.CORES.items()}
    named = {f"{title} {name}": function for name, function in functions.items()}
    return SeededFaults(function, titled, named, functions[correct.EAGER], supports, title)


_LOWER_RIGHT = Supports(features=_DECLARED, align="lower_right")
# Dense offsets past 2**31 have faults of their own, among those of torch's signature.
_DENSE = replace(_LOWER_RIGHT, layouts=tuple(kind for kind in LAYOUTS if kind != "huge"))

DENSE = _seeded("serving attention", sound.dense, correct.dense, table.DENSE, _DENSE)
VARLEN = _seeded("packed attention", sound.packed, correct.packed, table.PACKED, _LOWER_RIGHT)
PAGED = _seeded("paged attention", sound.paged, correct.paged, table.PAGED, _LOWER_RIGHT)

# No function gets such heads unless it declares them. A small size beside them keeps the long cases affordable.
_LARGE = Supports(
    dtypes=["bfloat16"], head_sizes=[16, 512], features=["causal", "gqa", "cross"], layouts=[], align="lower_right"
)
LARGE_HEADS = _seeded("attention with large heads", sound.dense, correct.dense, table.LARGE_HEADS, _LARGE)
_LATENT = replace(_LARGE, head_sizes=(16, 576), page_sizes=(16,))
LATENT = _seeded("latent attention", sound.paged, correct.paged, table.LATENT, _LATENT)
