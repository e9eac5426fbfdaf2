"""Pieces of the models that rudnn's own suites use by themselves. They may change from release to release."""

from rudnn_reference._ops.attention import seen_keys
from rudnn_reference._ops.attention_ring import ring_positions
from rudnn_reference._ops.conv2d import Patches
from rudnn_reference._ops.softmax import row_sums
from rudnn_reference._weights import softmax_weights

__all__ = ["Patches", "ring_positions", "row_sums", "seen_keys", "softmax_weights"]
