"""Attention over a sequence that is split among the ranks of a process group."""

from rudnn._ops.ring.api import ring_attention
from rudnn._ops.ring.splits import join_sequence, split_sequence

__all__ = ["join_sequence", "ring_attention", "split_sequence"]
