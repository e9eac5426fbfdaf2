"""Models of attention over packed, paged and split keys, each by way of the dense model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rudnn_reference._ball import Ball
from rudnn_reference._ops.attention import attention, seen_keys
from rudnn_reference._precision import STRICT, Precision


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    grad_out: Tensor | None = None,
    grad_lse: Tensor | None = None,
    dropout_keep: Tensor | None = None,
    **options: Any,
) -> dict[str, Ball]:
    """Each sequence on its own. `dropout_keep` is (sequences, Hq, most queries, most keys).

    Cumulative lengths are clamped to the tensors. A token that no sequence holds is a row that sees no key.
    max_seqlen_q and max_seqlen_k are hints for a kernel, and mean nothing here.
    """
    queries, keys = _spans(cu_seqlens_q, len(q)), _spans(cu_seqlens_k, len(k))
    nothing = slice(0, 0)
    # The tokens before and after all sequences take part too, unpaired, so that the results cover their tensors.
    pairs = [
        (slice(0, queries[0].start if queries else 0), nothing, None),
        (nothing, slice(0, keys[0].start if keys else 0), None),
        *((rows, cols, index) for index, (rows, cols) in enumerate(zip(queries, keys, strict=True))),
        (slice(queries[-1].stop if queries else 0, len(q)), nothing, None),
        (nothing, slice(keys[-1].stop if keys else 0, len(k)), None),
    ]
    parts = []
    for rows, cols, index in [pair for pair in pairs if _length(pair[0]) or _length(pair[1])] or pairs[:1]:
        slopes, keep = alibi_slopes, dropout_keep
        if slopes is not None and slopes.ndim == 2:
            slopes = None if index is None else slopes[index]
        if keep is not None:
            keep = keep.new_ones(()) if index is None else keep[index, :, : _length(rows), : _length(cols)]
        parts.append(
            attention(
                _as_batch(q, rows),
                _as_batch(k, cols),
                _as_batch(v, cols),
                alibi_slopes=slopes,
                sinks=None if sinks is None else sinks.float(),
                grad_out=None if grad_out is None else _as_batch(grad_out, rows),
                grad_lse=None if grad_lse is None else _as_batch(grad_lse, rows),
                dropout_keep=keep,
                **options,
            )
        )
    results = {}
    for name in parts[0]:
        if name == "dsinks" and sinks is not None:
            results[name] = Ball.cat([part[name][None] for part in parts], 0).sum(0).stored(sinks.dtype)
        else:
            results[name] = _as_packed([part[name] for part in parts])
    return results


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    align: str = "lower_right",
    **options: Any,
) -> dict[str, Ball]:
    """Key j of item b is cache[block_table[b, j // page size], j % page size]. Lengths are clamped to the table.

    An item that sees a page which the caches do not have gets NaN, as on a GPU. With `cu_seqlens_q`, the queries and
    the results are packed as in `varlen_attention`, and `max_seqlen_q` means nothing here either.
    A float8 cache stands for its values times its scale exactly, and a scale that is not given is 1. Without
    `cu_seqlens_q`, a scale may also be (B, Hkv).
    """
    if cu_seqlens_q is not None:
        options |= {"k_scale": k_scale, "v_scale": v_scale, "align": align}
        return _ragged_paged(q, k_cache, v_cache, block_table, key_lengths, cu_seqlens_q, **options)
    exists = (block_table >= 0) & (block_table < len(k_cache))
    k, v = (_gathered(cache, block_table, exists) for cache in (k_cache, v_cache))
    if k_scale is not None or v_scale is not None:
        scales = [k.new_ones(()) if scale is None else scale.detach().double() for scale in (k_scale, v_scale)]
        k, v = (keyed * scale[..., None, None] for keyed, scale in zip((k, v), scales, strict=True))
        sizes = torch.cat([k.new_ones(1), *(scale.flatten().abs().nan_to_num(0, 0) for scale in scales)])
        options["cache_scale"] = float(sizes.max())
    results = attention(q, k, v, key_lengths=key_lengths, align=align, **options)
    positions = {name: options[name] for name in ("causal", "window") if name in options}
    seen = seen_keys(q.shape[2], k.shape[2], key_lengths, q.device, align=align, **positions)[:, 0, :, 0]
    whole = (exists.repeat_interleave(k_cache.shape[1], 1) | ~seen).all(1)
    return {name: ball.where(whole.reshape(-1, *[1] * (ball.mid.ndim - 1)), math.nan) for name, ball in results.items()}


def _ragged_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    key_lengths: Tensor,
    cu_seqlens_q: Tensor,
    *,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> dict[str, Ball]:
    """Each item as a batch of one. The tokens before and after all items are items without keys."""
    spans = _spans(cu_seqlens_q, len(q))

    def without_keys(rows: slice) -> dict[str, Ball]:
        no_pages, no_keys = block_table.new_zeros((1, 0)), key_lengths.new_zeros(1)
        return paged_attention(_as_batch(q, rows), k_cache, v_cache, no_pages, no_keys, **options)

    before, after = slice(0, spans[0].start if spans else 0), slice(spans[-1].stop if spans else 0, len(q))
    parts = [without_keys(before)] if _length(before) or not spans else []
    for item, (rows, pages, length) in enumerate(zip(spans, block_table[:, None], key_lengths[:, None], strict=True)):
        slopes = alibi_slopes[item] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        queries = _as_batch(q, rows)
        parts.append(paged_attention(queries, k_cache, v_cache, pages, length, alibi_slopes=slopes, **options))
    parts += [without_keys(after)] if _length(after) else []
    return {name: _as_packed([part[name] for part in parts]) for name in parts[0]}


def _gathered(cache: Tensor, block_table: Tensor, exists: Tensor) -> Tensor:
    """(B, Hkv, keys, D), with zeros for the pages that do not exist. float8 becomes float64, to be scaled."""
    dtype = torch.float64 if cache.itemsize == 1 else cache.dtype
    pages = cache.new_zeros((*block_table.shape, *cache.shape[1:]), dtype=dtype)
    pages[exists] = cache[block_table[exists].long()].to(dtype)
    return pages.flatten(1, 2).transpose(1, 2)


def merge_attention(
    outputs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    precision: Precision = STRICT,
    grad_out: Tensor | None = None,
    grad_lse: Tensor | None = None,
) -> dict[str, Ball]:
    """A merge is attention for one query, with the parts as keys, their LSEs as scores and their outputs as values.

    An infinite LSE of either sign marks an empty part. "doutputs" and "dlses" hold the parts along their first axis.
    """
    values, scores = torch.stack(list(outputs), -2), torch.stack(list(lses), -1)
    scores = scores.masked_fill(scores.isinf(), -math.inf)
    *shape, parts, size = values.shape
    rows = math.prod(shape)
    values = values.where(scores[..., None] != -math.inf, 0).reshape(rows, 1, parts, size)
    results = attention(
        values.new_zeros((rows, 1, 1, 1)),
        values.new_zeros((rows, 1, parts, 1)),
        values,
        bias=scores.reshape(rows, 1, 1, parts),
        return_lse=True,
        precision=precision,
        grad_out=None if grad_out is None else grad_out.reshape(rows, 1, 1, size),
        grad_lse=None if grad_lse is None else grad_lse.reshape(rows, 1, 1),
    )
    merged = {
        "out": results["out"].map(lambda part: part.reshape(*shape, size)),
        "lse": results["lse"].map(lambda part: part.reshape(shape)),
    }
    if "dv" in results:
        merged["doutputs"] = results["dv"].map(lambda part: part.reshape(*shape, parts, size).movedim(-2, 0))
        merged["dlses"] = results["dbias"].map(lambda part: part.reshape(*shape, parts).movedim(-1, 0))
    return merged


def _spans(cumulative: Tensor, tokens: int) -> list[slice]:
    edges = cumulative.clamp(0, tokens).tolist()
    if edges != sorted(edges):
        raise ValueError(f"cumulative lengths must not decrease, got {cumulative.tolist()}")
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _length(span: slice) -> int:
    return span.stop - span.start


def _as_batch(packed: Tensor, span: slice) -> Tensor:
    return packed[span].transpose(0, 1)[None]


def _as_packed(batches: list[Ball]) -> Ball:
    return Ball.cat(batches, 2).map(lambda part: part[0].transpose(0, 1))
