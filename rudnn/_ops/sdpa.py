"""torch's `scaled_dot_product_attention`, translated into one call of `rudnn.attention`."""

import math
from typing import Any

import torch

from rudnn._ops.arguments import is_dtensor
from rudnn._ops.attention import attention
from rudnn.runtime import Placeholder, remembered


@remembered
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`, with the meaning of torch's math backend.

    Args:
        query: (..., Hq, Lq, D), of rank 2 or more. The leading axes of all three operands broadcast.
        key: (..., Hk, Lk, D).
        value: (..., Hv, Lk, Dv).
        attn_mask: boolean (True keeps), or added to the scores (float32 or the query's type); it broadcasts to
            (..., Hq, Lq, Lk). torch's `causal_upper_left` and `causal_lower_right` objects work too.
        dropout_p: the share of weights to drop, in training and evaluation alike.
        is_causal: query i sees keys 0 to i. Given with `attn_mask`, both apply.
        scale: the factor on the scores; 1/√D if None.
        enable_gqa: Hk and Hv may be any divisors of Hq.

    Returns:
        (..., Hq, Lq, Dv). A row that sees no key is zero.

    Raises:
        TypeError, ValueError: for bad arguments, float64, nested tensors and head sizes past 512.
    """
    _check_matrices(query, key, value)
    operands = (query, key, value)
    rank = max(operand.dim() for operand in operands)
    batch = _broadcast_batch(query, key, value)
    heads, key_heads = _head_counts(query, key, value, enable_gqa)
    scores = (*batch, heads, query.shape[-2], key.shape[-2])
    output = attention(
        _as_operand(query, batch, heads),
        _as_operand(key, batch, key_heads),
        _as_operand(value, batch, key_heads),
        scale=scale,
        dropout_p=dropout_p,
        **_masking(attn_mask, is_causal, scores[-rank:], query),
    )
    if rank in (3, 4):
        return output if rank == 4 else output.squeeze(0)
    return output.reshape((*scores[:-1], value.shape[-1])[-rank:])


def _check_matrices(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if not isinstance(operand, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
        if operand.is_nested:
            raise TypeError(f"{name} is a nested tensor, which is not supported: use rudnn.varlen_attention")
        if operand.dim() < 2:
            raise ValueError(f"{name} must have shape (..., length, head size), got {tuple(operand.shape)}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have the query's head size {query.shape[-1]}, got {key.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have the key's length {key.shape[-2]}, got {value.shape[-2]}")


def _broadcast_batch(*operands: torch.Tensor) -> tuple[int, ...]:
    """The common shape of the axes before the heads."""
    batch = [1] * max(operand.dim() - 3 for operand in operands)
    for name, operand in zip(("query", "key", "value"), operands, strict=True):
        for axis in range(-1, 2 - operand.dim(), -1):
            size = operand.shape[axis - 3]
            if batch[axis] == 1:
                batch[axis] = size
            elif size != 1 and size != batch[axis]:
                raise ValueError(
                    f"{name}'s batch axes must broadcast with {tuple(batch)}, got shape {tuple(operand.shape)}"
                )
    return tuple(batch)


def _head_counts(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> tuple[int, int]:
    """The heads of the result, and the fewest heads that key and value can both be brought to."""
    heads, key_heads, value_heads = (operand.shape[-3] if operand.dim() > 2 else 1 for operand in (query, key, value))
    if heads == 1 and not enable_gqa:
        heads = value_heads if key_heads == 1 else key_heads
    for name, count in (("key", key_heads), ("value", value_heads)):
        if count != heads and count != 1 and not (enable_gqa and count > 0 and heads % count == 0):
            accepted = f"a divisor of {heads}" if enable_gqa else f"{heads} or 1 (a divisor needs enable_gqa=True)"
            raise ValueError(f"{name}'s head count must be {accepted}, got {count}")
    if key_heads == value_heads or value_heads == 1:
        return heads, key_heads
    return heads, value_heads if key_heads == 1 else heads


def _as_operand(operand: torch.Tensor, batch: tuple[int, ...], heads: int) -> torch.Tensor:
    """Bring (..., length, size) to (B, heads, length, size), as a view wherever strides can express it."""
    if operand.dim() == 4 and operand.shape[:2] == (*batch, heads):
        return operand
    if operand.dim() == 3 and batch in ((), (1,)) and operand.shape[0] == heads:
        return operand[None]
    _require_unsharded(operand)
    if operand.dim() > 2 and operand.shape[-3] != 1 and operand.shape[-3] != heads:
        operand = operand.repeat_interleave(heads // operand.shape[-3], dim=-3)
    item = (heads, *operand.shape[-2:])
    return operand.expand(*batch, *item).reshape(math.prod(batch), *item)


def _masking(attn_mask: Any, is_causal: bool, scores: tuple[int, ...], query: torch.Tensor) -> dict[str, Any]:
    """The arguments of `attention` that `attn_mask` and `is_causal` stand for."""
    if attn_mask is None:
        return {"causal": is_causal}
    if not isinstance(attn_mask, torch.Tensor):
        raise TypeError(f"attn_mask must be a tensor or None, got {type(attn_mask).__name__}")
    if type(attn_mask) is not torch.Tensor and not isinstance(attn_mask, Placeholder):
        from torch.nn.attention.bias import CausalBias  # imports the whole of dynamo, so only when it may be needed

        if isinstance(attn_mask, CausalBias):
            return {"causal": True, "align": _alignment(attn_mask, is_causal, scores)}
    accepted, device = (torch.bool, torch.float32, query.dtype), query.device.type
    if attn_mask.dtype not in accepted and not (attn_mask.is_floating_point() and torch.is_autocast_enabled(device)):
        raise TypeError(f"attn_mask must be bool, float32 or the query's {query.dtype}, got {attn_mask.dtype}")
    role = "mask" if attn_mask.dtype == torch.bool else "bias"
    return {"causal": is_causal, role: _as_scores(attn_mask, scores)}


def _alignment(triangle: Any, is_causal: bool, scores: tuple[int, ...]) -> str:
    """Read a `CausalBias`: a tensor subclass whose attributes are the mask, and whose data is not."""
    from torch.nn.attention.bias import CausalVariant

    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a CausalBias, which sets the alignment itself")
    lengths = (triangle.seq_len_q, triangle.seq_len_kv)
    if triangle.variant == CausalVariant.UPPER_LEFT or lengths[0] == lengths[1]:
        return "upper_left"
    if lengths != scores[-2:]:
        raise ValueError(f"attn_mask must be a CausalBias of lengths {scores[-2:]}, got {lengths}")
    return "lower_right"


def _as_scores(attn_mask: torch.Tensor, scores: tuple[int, ...]) -> torch.Tensor:
    """Bring a mask to rank 4 or less, and keep its broadcast axes at size 1, so that no gradient has the full size."""
    trailing = zip(attn_mask.shape[::-1], scores[::-1], strict=False)
    if attn_mask.dim() > len(scores) or any(size != 1 and size != full for size, full in trailing):
        raise ValueError(f"attn_mask must broadcast to the scores' shape {scores}, got {tuple(attn_mask.shape)}")
    if len(scores) <= 4:
        return attn_mask
    _require_unsharded(attn_mask)
    item = (1, 1, 1, *attn_mask.shape)[-3:]
    if math.prod(attn_mask.shape[:-3]) == 1:
        return attn_mask.reshape(1, *item)
    return attn_mask.expand(*scores[:-3], *item).reshape(math.prod(scores[:-3]), *item)


def _require_unsharded(tensor: Any) -> None:
    if is_dtensor(tensor) and not all(placement.is_replicate() for placement in tensor.placements):
        raise ValueError(
            f"a DTensor of shape {tuple(tensor.shape)}, placed {tensor.placements}, would have to be gathered: sharded "
            "operands need 3 or 4 axes and the same batch size, and key and value the same number of heads"
        )
