"""The model of a function with torch's signature, which may also take the serving options of `rudnn.attention`."""

from typing import Any

import torch
from torch import Tensor

import rudnn_reference
from rudnn_reference import Ball

_SERVING_OPTIONS = {"window", "softcap", "alibi_slopes", "sinks", "return_lse", "key_lengths"}


def sdpa_model(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> dict[str, Ball]:
    """With a serving option, the tensors have rank 4."""
    if not _SERVING_OPTIONS & options.keys():
        return rudnn_reference.scaled_dot_product_attention(query, key, value, *arguments, **options)
    options.pop("enable_gqa", None)
    if (mask := options.pop("attn_mask", None)) is not None:
        options["mask" if mask.dtype == torch.bool else "bias"] = mask
    causal = options.pop("is_causal", False)
    return rudnn_reference.attention(query, key, value, *arguments, causal=causal, **options)
