"""Triton kernels for attention, matrix products, convolution and softmax, written from small tile components."""

from rudnn import components
from rudnn._ops.attention import attention, merge_attention, paged_attention, prepare_mask, varlen_attention
from rudnn._ops.gemm import conv2d, linear
from rudnn._ops.ring import join_sequence, ring_attention, split_sequence
from rudnn._ops.sdpa import scaled_dot_product_attention
from rudnn._ops.softmax import softmax

__all__ = [
    "attention",
    "components",
    "conv2d",
    "join_sequence",
    "linear",
    "merge_attention",
    "paged_attention",
    "prepare_mask",
    "ring_attention",
    "scaled_dot_product_attention",
    "softmax",
    "split_sequence",
    "varlen_attention",
]
