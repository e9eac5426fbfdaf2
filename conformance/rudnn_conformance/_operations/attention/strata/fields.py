"""Values for a case's fields that several of attention's strata share."""

from typing import Any

from hypothesis import strategies as st

from rudnn_conformance.suite import RunSettings

SAME = "as many as the keys"  # a value for `queries`
EVERY_GRADIENT = ("q", "k", "v", "bias", "sinks")
ALONE = {"batch": 1, "key_heads": 1}
# With these, one key too many or too few shows in any type. In a row of many hundreds, that takes the values "edges".
COUNTING = {"scores": "gentle", "values": "identity", "upstream": "identity"}
EVERY_SERVED = {"window": (9, 0), "softcap": 1.0, "alibi": "bh", "sinks": "heavy", "lse": "returned"}
WIDE_TYPES, HALF_TYPES = ("float32", "bfloat16"), ("float16", "bfloat16")


def one(*choices: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(choices)


def head_size_near(settings: RunSettings, wanted: int) -> int:
    """The nearest that the subject declares."""
    return min(settings.supports.head_sizes or (wanted,), key=lambda size: abs(size - wanted))
