"""The public attention functions."""

from typing import Any

from torch import Tensor

from rudnn._ops.arguments import autocast, is_dtensor, require_tensor
from rudnn._ops.attention import checks
from rudnn._ops.attention.call import Call
from rudnn._ops.attention.ops import attention_op
from rudnn._ops.attention.prepared import PreparedMask
from rudnn._ops.attention.seed import draw_seed
from rudnn.runtime import remembered

Window = tuple[int | None, int | None]


@remembered
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | PreparedMask | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    align: str = "upper_left",
    key_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """softmax(scores) · v, of shape (B, Hq, Lq, Dv); with `return_lse`, also the float32 log-sum-exp (B, Hq, Lq).

    Scores are scaled, capped, biased and masked, in that order. A row with no visible key gives 0.

    Args:
        q: (B, Hq, Lq, D), of float16, bfloat16 or float32, with any strides. D and Dv run from 1 to 512.
        k: (B, Hkv, Lk, D). Query head h reads key head h // (Hq / Hkv).
        v: (B, Hkv, Lk, Dv).
        mask: Booleans that broadcast to (B, Hq, Lq, Lk), where True keeps; or what `prepare_mask` made of them.
        bias: Added to the scores, to which it broadcasts.
        causal: Hide the keys after a query's position.
        window: Keep only (left, right) keys beside a query's position. None on a side is unbounded.
        align: Query i sits at key i for "upper_left", and at i + Lk − Lq for "lower_right".
        key_lengths: Integers (B,) that stand in for Lk, item by item.
        scale: 1 / √D by default.
        softcap: Scores become softcap · tanh(score / softcap).
        alibi_slopes: (Hq,) or (B, Hq). Adds −slope · |position − key|.
        sinks: (Hq,). One more score in every row, which has no value.
        dropout_p: The chance that a weight is dropped, drawn from torch's generator.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.require_dense(q, k, v)
    if key_lengths is not None:
        checks.require_integers("key_lengths", key_lengths, (q.shape[0],), q.device)
    call = Call(q, k, v, key_lengths=key_lengths, **checks.mask_and_bias(mask, bias, q, k.shape[2]))
    out, lse = _attend(call, causal, window, align, scale, softcap, alibi_slopes, sinks, dropout_p)
    return (out, lse) if return_lse else out


@remembered
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window | None = None,
    align: str = "upper_left",
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """`attention` on sequences packed end to end: q, k and v are (tokens, H, D), and the LSE is (tokens, Hq).

    Sequence s holds tokens cu_seqlens[s] to cu_seqlens[s + 1] − 1, and may be empty. It is clamped to the tensors.
    A query that no sequence holds is a row with no visible key. max_seqlen_q and max_seqlen_k are hints that choose
    the launch plan: a longer sequence is still used whole.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.require_operands({"q": q, "k": k, "v": v}, "(tokens, H, D)")
    checks.require_equal("number of tokens", k=k.shape[0], v=v.shape[0])
    checks.require_length("q", q.shape[0])
    checks.require_length("k", k.shape[0])
    checks.require_integers("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), q.device)
    checks.require_integers("cu_seqlens_k", cu_seqlens_k, (cu_seqlens_q.shape[0],), q.device)
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q must have an entry for each sequence and one more, got none")
    checks.require_count("max_seqlen_q", max_seqlen_q)
    checks.require_count("max_seqlen_k", max_seqlen_k)
    q, k, v = _as_batch(q), _as_batch(k), _as_batch(v)
    call = Call(
        q, k, v, query_starts=cu_seqlens_q, key_starts=cu_seqlens_k, max_queries=max_seqlen_q, max_keys=max_seqlen_k
    )
    out, lse = _attend(call, causal, window, align, scale, softcap, alibi_slopes, sinks, dropout_p)
    return _as_packed(out, lse, return_lse)


@remembered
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
    causal: bool = False,
    window: Window | None = None,
    align: str = "lower_right",
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` of q (B, Hq, Lq, D) on caches of (pages, page size, Hkv, D), forward only.

    Key j of item b is in page block_table[b, j // page size], for j below key_lengths[b]. Pages may have any size, and
    lengths are clamped to the table. If a query sees a page that the caches do not have, CPU tensors raise ValueError,
    and on a GPU that item's results are NaN.

    With `cu_seqlens_q` (B + 1,), each item has its own number of queries, packed as in `varlen_attention`: q is
    (tokens, Hq, D) and the LSE is (tokens, Hq). `max_seqlen_q` is an optional hint that chooses the launch plan.

    Beside half-precision queries, both caches may be float8_e4m3fn or float8_e5m2. Each then stands for its values
    times `k_scale` or `v_scale`: float32, of shape () or (Hkv,), and 1 by default.

    q and the keys may have up to 576 channels, and the values 512. For latent attention, pass `k_cache[..., :512]` as
    `v_cache`: one load then serves as both.
    """
    q = autocast(q)  # casting a whole cache would cost more than the attention
    ragged = cu_seqlens_q is not None
    checks.require_query_packing(q, cu_seqlens_q, max_seqlen_q)
    layout = "(tokens, H, D)" if ragged else "(B, H, L, D)"
    checks.require_operands({"q": q, "k_cache": k_cache, "v_cache": v_cache}, layout, paged=True)
    checks.require_equal("pages and page size", k_cache=k_cache.shape[:2], v_cache=v_cache.shape[:2])
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    checks.require_cache_scales(q, k_cache, **scales)
    page_size = k_cache.shape[1]
    if page_size < 1:
        raise ValueError(f"k_cache's page size must be at least 1, got {page_size}")
    checks.require_integers("block_table", block_table, ("B" if ragged else q.shape[0], "pages per item"), q.device)
    checks.require_integers("key_lengths", key_lengths, (block_table.shape[0],), q.device)
    if cu_seqlens_q is not None:
        checks.require_integers("cu_seqlens_q", cu_seqlens_q, (block_table.shape[0] + 1,), q.device)
    checks.require_length("q", q.shape[0 if ragged else 2])
    checks.require_length("block_table", block_table.shape[1] * page_size)
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("sinks", sinks), *scales.items()):
        checks.require_no_gradient(name, tensor, "paged_attention is forward only")
    call = Call(
        _as_batch(q) if ragged else q,
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        key_lengths=key_lengths,
        query_starts=cu_seqlens_q,
        max_queries=max_seqlen_q,
        block_table=block_table,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    out, lse = _attend(call, causal, window, align, scale, softcap, alibi_slopes, sinks, 0.0)
    if ragged:
        return _as_packed(out, lse, return_lse)
    return (out, lse) if return_lse else out


def _as_batch(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1)[None]


def _as_packed(out: Tensor, lse: Tensor, return_lse: bool) -> Any:
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0).T.contiguous()) if return_lse else out


def _attend(
    call: Call,
    causal: bool,
    window: Window | None,
    align: str,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> tuple[Tensor, Tensor]:
    """Check the options that all storage kinds share, and run the call with them."""
    checks.require_positions(causal, window, align)
    checks.require_score_options(scale, softcap, dropout_p)
    device, heads = call.q.device, call.heads
    if alibi_slopes is not None:
        require_tensor("alibi_slopes", alibi_slopes, device=device)
        checks.require_shape("alibi_slopes", alibi_slopes, (heads,), (call.sequences, heads))
        checks.require_no_gradient("alibi_slopes", alibi_slopes, "rudnn has none for it (a bias has)")
    if sinks is not None:
        require_tensor("sinks", sinks, device=device)
        checks.require_shape("sinks", sinks, (heads,))
    left, right = (None, None) if window is None else window
    call = call._replace(
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seed=draw_seed(call.q) if dropout_p > 0 else None,
        dropout_p=dropout_p,
        causal=causal,
        window_left=left,
        window_right=right,
        align=align,
        scale=scale,
        softcap=softcap,
    )
    if any(map(is_dtensor, call)):
        from rudnn._ops.attention import sharded  # it imports torch.distributed.tensor

        return sharded.attend(call)
    out, lse, _ = attention_op(*call)
    return out, lse
