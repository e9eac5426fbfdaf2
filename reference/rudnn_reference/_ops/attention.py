"""Models of `rudnn.attention` and `rudnn.scaled_dot_product_attention`.

They return balls by name: "out" and "lse", and given `grad_out` also "dq", "dk", "dv", "dbias" and "dsinks".
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rudnn_reference._ball import Ball
from rudnn_reference._ops.attention_block import Block
from rudnn_reference._ops.attention_chunks import attend_in_chunks, select
from rudnn_reference._precision import STRICT, Precision


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "upper_left",
    key_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    precision: Precision = STRICT,
    grad_out: Tensor | None = None,
    grad_lse: Tensor | None = None,
    dropout_keep: Tensor | None = None,
    rows: Tensor | None = None,
    cache_scale: float | None = None,
) -> dict[str, Ball]:
    """Beside the arguments of `rudnn.attention`:

    grad_out, grad_lse: the gradients that arrive at the output and at the LSE.
    dropout_keep: which weights dropout kept. It broadcasts to the scores.
    rows: model only these queries. "out", "lse", "dq" and "dbias" then hold just their rows, and the other gradients
        are those of a `grad_out` that is zero elsewhere.
    cache_scale: k and v are a float8 cache's values times its scales, none of which is larger than this.
    """
    if align not in ("upper_left", "lower_right"):
        raise ValueError(f"align got {align!r}; accepted are 'upper_left' and 'lower_right'")
    lengths = None if key_lengths is None else key_lengths.long().clamp(0, k.shape[-2]).reshape(-1, 1, 1, 1)
    shift = (k.shape[-2] if lengths is None else lengths) - q.shape[-2] if align == "lower_right" else 0
    window = _window(causal, window)
    if window != (None, None):
        seen = seen_keys(q.shape[-2], k.shape[-2], lengths, k.device, window=window, align=align)
        seen = seen[0, 0] if lengths is None else seen
        k, v = k.where(seen, 0), v.where(seen, 0)
    results = _evaluate(
        {"dq": q, "dk": k, "dv": v, "dbias": bias, "dsinks": None if sinks is None else sinks[:, None, None]},
        precision,
        rows,
        grouped=True,
        scale=scale,
        positions=torch.arange(q.shape[-2], device=q.device)[:, None] + shift,
        key_lengths=lengths,
        window=window,
        mask=mask,
        softcap=softcap,
        alibi_slopes=None if alibi_slopes is None else alibi_slopes[..., None, None],
        dropout_p=dropout_p,
        dropout_keep=dropout_keep,
        grad_out=grad_out,
        grad_lse=None if grad_lse is None else grad_lse[..., None],
        cache_scale=cache_scale,
    )
    lse = results.pop("lse")[..., 0]
    if "dsinks" in results:
        results["dsinks"] = results["dsinks"][:, 0, 0]
    return results | {"lse": lse} if return_lse else results


def seen_keys(
    queries: int,
    keys: int,
    key_lengths: Tensor | None,
    device: torch.device,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "upper_left",
) -> Tensor:
    """(B or 1, 1, Lk, 1): the keys that position alone leaves visible to some query. The others may hold anything."""
    lengths = torch.tensor(keys, device=device) if key_lengths is None else key_lengths.long().clamp(0, keys)
    lengths, index = lengths.reshape(-1, 1, 1, 1), torch.arange(keys, device=device)[:, None]
    past_first_query = (index - (lengths - queries if align == "lower_right" else 0)).double()
    left, right = (math.inf if side is None else side for side in _window(causal, window))
    return (index < lengths) & (past_first_query >= -left) & (past_first_query < queries + right) & (queries > 0)


def _window(causal: bool, window: tuple[int | None, int | None] | None) -> tuple[int | None, int | None]:
    left, right = window or (None, None)
    return left, 0 if causal else right


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    align: str = "upper_left",
    precision: Precision = STRICT,
    grad_out: Tensor | None = None,
    dropout_keep: Tensor | None = None,
    rows: Tensor | None = None,
) -> dict[str, Ball]:
    """torch's meaning, at any rank. `align` places the causal mask; the other additions are as in `attention`."""
    is_boolean = attn_mask is not None and attn_mask.dtype == torch.bool
    shift = key.shape[-2] - query.shape[-2] if align == "lower_right" else 0
    results = _evaluate(
        {"dq": query, "dk": key, "dv": value, "dbias": None if is_boolean else attn_mask, "dsinks": None},
        precision,
        rows,
        grouped=enable_gqa,
        scale=scale,
        positions=torch.arange(query.shape[-2], device=query.device)[:, None] + shift,
        window=(None, 0 if is_causal else None),
        mask=attn_mask if is_boolean else None,
        dropout_p=dropout_p,
        dropout_keep=dropout_keep,
        grad_out=grad_out,
    )
    del results["lse"]
    return results


def _evaluate(
    inputs: dict[str, Any],
    precision: Precision,
    rows: Tensor | None,
    grouped: bool,
    scale: float | None,
    **options: Any,
) -> dict[str, Ball]:
    """`inputs` holds each tensor that has a gradient, under that gradient's name. `options` are fields of `Block`."""
    if options["dropout_p"] and options["dropout_keep"] is None:
        raise ValueError("dropout_p needs dropout_keep: the model does not draw a pattern of its own")
    q, k, v = inputs["dq"], inputs["dk"], inputs["dv"]
    if grouped:
        k, v = (_for_each_head(keyed, q.shape[-3]) for keyed in (k, v))
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    fields = options | {"k": k, "v": v, "bias": inputs["dbias"], "sinks": inputs["dsinks"]}
    for name, value in fields.items():
        if isinstance(value, Tensor):
            fields[name] = value.detach()[(None,) * (len(leading) + 2 - value.ndim)]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    block = Block(q=q.detach().expand(*leading, -1, -1), scale=scale, **fields)
    if block.grad_out is None and block.grad_lse is not None:
        block = replace(block, grad_out=q.new_zeros((*block.q.shape[:-1], v.shape[-1])))
    if rows is not None:
        block = select(block, len(leading), rows.to(q.device))

    results = attend_in_chunks(block, precision, q.shape[-2])
    results["out"] = results["out"].stored(q.dtype)
    for name in inputs.keys() & results.keys():
        shape = list(inputs[name].shape)
        if rows is not None and name in ("dq", "dbias") and len(shape) > 1:
            shape[-2] = results[name].shape[-2]
        results[name] = _gathered(results[name], shape, inputs[name].dtype)
    return results


def _for_each_head(keyed: Tensor, heads: int) -> Tensor:
    """Query head h reads key head h // (Hq / Hkv)."""
    return keyed if keyed.shape[-3] in (1, heads) else keyed.repeat_interleave(heads // keyed.shape[-3], -3)


def _gathered(gradient: Ball, shape: list[int], dtype: torch.dtype) -> Ball:
    """Sum a gradient over the heads and batch items that share its input. Each share counts as a result."""
    if gradient.mid.numel() != math.prod(shape):
        gradient = gradient.rounded(dtype)
    if len(shape) > 2 and shape[-3] not in (1, gradient.shape[-3]):
        group = gradient.shape[-3] // shape[-3]
        gradient = gradient.map(lambda part: part.unflatten(-3, (shape[-3], group))).sum(-3)
    return gradient.sum_to(shape).stored(dtype)
