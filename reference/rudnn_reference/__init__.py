"""Exact models of rudnn's operations and components, with derived error bounds.

An operation's model takes the arguments of the rudnn function of the same name, and `precision` and `grad_out`.
It returns, by name, each result as float64 values (`mid`) with the most that rounding can move them (`rad`).
"""

from rudnn_reference._ops.attention import attention, scaled_dot_product_attention
from rudnn_reference._ops.attention_storage import merge_attention, paged_attention, varlen_attention

__all__ = ["attention", "merge_attention", "paged_attention", "scaled_dot_product_attention", "varlen_attention"]
