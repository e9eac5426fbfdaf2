"""Attention: one forward loop and its backward pass, over dense, packed and paged storage."""

from rudnn._ops.attention.api import attention, paged_attention, varlen_attention
from rudnn._ops.attention.merge import merge_attention
from rudnn._ops.attention.prepared import prepare_mask

__all__ = ["attention", "merge_attention", "paged_attention", "prepare_mask", "varlen_attention"]
