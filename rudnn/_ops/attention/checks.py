"""The checks on attention's arguments. Each error names the argument, what came and what is accepted."""

from typing import Any

import torch
from torch import Tensor

from rudnn._ops.arguments import require_broadcast, require_number, require_tensor
from rudnn._ops.attention.prepared import PreparedMask
from rudnn.runtime import MAX_HEAD_SIZE

MAX_LENGTH = 2**30 - 1  # keeps every position, and its window, within 32 bits
MAX_CACHED_KEY_SIZE = MAX_HEAD_SIZE + 64  # latent attention's keys are their values and 64 rotary channels
_FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def require_operands(operands: dict[str, Tensor], layout: str, paged: bool = False) -> None:
    """Queries, keys and values must agree in type, device, heads and head size. A cache may be float8."""
    (q_name, q), (k_name, k), (v_name, v) = operands.items()
    require_tensor(q_name, q)
    require_tensor(k_name, k, (q.dtype, *_FLOAT8_TYPES) if paged else (q.dtype,), q.device)
    require_tensor(v_name, v, (k.dtype,), q.device)
    for name, tensor in operands.items():
        largest = MAX_CACHED_KEY_SIZE if paged and name != v_name else MAX_HEAD_SIZE
        wanted = "(pages, page size, H, D)" if paged and name != q_name else layout
        if tensor.dim() != len(wanted.split(",")):
            raise ValueError(f"{name} must have the shape {wanted}, got {tuple(tensor.shape)}")
        if not 1 <= tensor.shape[-1] <= largest:
            raise ValueError(f"{name}'s head size must be from 1 to {largest}, got {tensor.shape[-1]}")
    key_heads, value_heads = (k.shape[2], v.shape[2]) if paged else (k.shape[1], v.shape[1])
    require_equal("head size", **{q_name: q.shape[-1], k_name: k.shape[-1]})
    require_equal("number of heads", **{k_name: key_heads, v_name: value_heads})
    if q.shape[1] != 0 and (key_heads == 0 or q.shape[1] % key_heads != 0):
        raise ValueError(f"{q_name}'s heads must be a multiple of {k_name}'s, got {q.shape[1]} and {key_heads}")


def require_cache_scales(q: Tensor, cache: Tensor, **scales: Tensor | None) -> None:
    is_float8 = cache.dtype in _FLOAT8_TYPES
    if is_float8 and q.dtype == torch.float32:
        raise TypeError(f"q must be torch.float16 or torch.bfloat16 beside a float8 cache, got {q.dtype}")
    for name, scale in scales.items():
        if scale is not None:
            if not is_float8:
                raise ValueError(f"{name} is for a float8 cache, and this one is {cache.dtype}")
            require_tensor(name, scale, (torch.float32,), q.device)
            require_shape(name, scale, (), (cache.shape[2],))


def require_dense(q: Tensor, k: Tensor, v: Tensor) -> None:
    require_operands({"q": q, "k": k, "v": v}, "(B, H, L, D)")
    require_equal("batch size", q=q.shape[0], k=k.shape[0], v=v.shape[0])
    require_equal("length", k=k.shape[2], v=v.shape[2])
    require_length("q", q.shape[2])
    require_length("k", k.shape[2])


def require_query_packing(q: Tensor, cu_seqlens_q: Tensor | None, max_seqlen_q: int | None) -> None:
    """Over a paged cache, packed queries and the arguments that describe them come together or not at all."""
    require_tensor("q", q)
    if cu_seqlens_q is None and q.dim() == 3:
        raise ValueError(f"q must have the shape (B, H, L, D), got {tuple(q.shape)}: packed queries need cu_seqlens_q")
    if max_seqlen_q is not None:
        if cu_seqlens_q is None:
            raise ValueError("max_seqlen_q describes packed queries, so it needs cu_seqlens_q")
        require_count("max_seqlen_q", max_seqlen_q)


def require_equal(what: str, **values: Any) -> None:
    first, *others = values.values()
    for other in others:
        if other != first:
            got = " and ".join([str(value) for value in values.values()])
            raise ValueError(f"{' and '.join(values)} must have the same {what}, got {got}")


def require_length(name: str, length: int) -> None:
    if length > MAX_LENGTH:
        raise ValueError(f"{name} may cover at most {MAX_LENGTH} tokens, got {length}")


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} must be at least 0 and below 2**63, got {value}")


def require_shape(name: str, tensor: Tensor, *accepted: tuple[int | str, ...]) -> None:
    """A word in a shape stands for any size."""
    for shape in accepted:
        fits = tensor.dim() == len(shape)
        for size, wanted in zip(tensor.shape, shape, strict=False):
            fits = fits and (isinstance(wanted, str) or size == wanted)
        if fits:
            return
    shapes = " or ".join([str(shape).replace("'", "") for shape in accepted])
    raise ValueError(f"{name} must have the shape {shapes}, got {tuple(tensor.shape)}")


def require_integers(name: str, tensor: Tensor, shape: tuple[int | str, ...], device: torch.device) -> None:
    require_tensor(name, tensor, (torch.int32, torch.int64), device)
    require_shape(name, tensor, shape)


def require_no_gradient(name: str, tensor: Tensor | None, reason: str) -> None:
    if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but {reason}: detach it, or call under torch.no_grad()")


def require_positions(causal: Any, window: Any, align: Any) -> None:
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    if align not in ("upper_left", "lower_right"):
        raise ValueError(f"align must be 'upper_left' or 'lower_right', got {align!r}")
    if window is None:
        return
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), each an int or None, got {window!r}")
    for side in window:
        if side is not None:
            require_count("each side of window, unless None,", side)


def require_score_options(scale: Any, softcap: Any, dropout_p: Any) -> None:
    if scale is not None:
        require_number("scale", scale)
    if softcap is not None:
        require_number("softcap", softcap)
        if not softcap > 0:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
        require_number("scale / softcap", (1 if scale is None else scale) / softcap)
    require_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")


def mask_and_bias(mask: Tensor | PreparedMask | None, bias: Tensor | None, q: Tensor, keys: int) -> dict[str, Any]:
    """Check both, and give the fields of a `Call` that stand for them."""
    scores, meaning = (*q.shape[:3], keys), "(B, Hq, Lq, Lk)"
    fields = {}
    if isinstance(mask, PreparedMask):
        require_tensor("mask", mask._bits, (torch.int32,), q.device)
        require_broadcast("mask", mask._shape, scores, meaning)
        fields["mask"], fields["mask_blocks"] = mask._bits, mask._blocks
    elif mask is not None:
        if isinstance(mask, Tensor) and mask.is_floating_point():
            raise TypeError(f"mask must be torch.bool, got {mask.dtype}: pass an additive mask as bias")
        require_tensor("mask", mask, (torch.bool,), q.device)
        require_broadcast("mask", mask.shape, scores, meaning)
        fields["mask"] = mask[(None,) * (4 - mask.dim())]
    if bias is not None:
        require_tensor("bias", bias, device=q.device)
        require_broadcast("bias", bias.shape, scores, meaning)
        fields["bias"] = bias[(None,) * (4 - bias.dim())]
    return fields
