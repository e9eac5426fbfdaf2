"""Triton kernels for attention, matrix products, convolution and softmax, written from small tile components."""

from rudnn import components
from rudnn._ops.attention import attention, merge_attention, paged_attention, prepare_mask, varlen_attention
from rudnn._ops.gemm import conv2d, linear
from rudnn._ops.sdpa import scaled_dot_product_attention
from rudnn._ops.softmax import softmax

__all__ = [
    "attention",
    "components",
    "conv2d",
    "linear",
    "merge_attention",
    "paged_attention",
    "prepare_mask",
    "scaled_dot_product_attention",
    "softmax",
    "varlen_attention",
]
