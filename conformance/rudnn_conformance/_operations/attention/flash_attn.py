"""Call a function that has one of FlashAttention 2's three signatures, from the arguments of rudnn's own calls."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rudnn_conformance.suite import Trial

_NAMES = {name: name for name in ("causal", "dropout_p", "softcap", "alibi_slopes")}
_NAMES |= {"is_causal": "causal", "scale": "softmax_scale"}


def dense(trial: Trial, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """As `flash_attn_func`."""
    operands = (_by_token(trial, tensor) for tensor in (q, k, v))
    returned = trial.subject(*operands, **_keywords(options, "return_attn_probs"))
    return _results(returned, options, out=_by_head)


def packed(trial: Trial, q: Tensor, k: Tensor, v: Tensor, *lengths: Any, **options: Any) -> Any:
    """As `flash_attn_varlen_func`, whose LSE is (H, tokens)."""
    named = dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), lengths, strict=True))
    returned = trial.subject(q, k, v, **named, **_keywords(options, "return_attn_probs"))
    return _results(returned, options, lse=lambda lse: lse.T if lse.ndim == 2 else lse)


def paged(trial: Trial, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **options: Any) -> Any:
    """As `flash_attn_with_kvcache`. A float8 cache's scales go as FlashAttention 3 takes them."""
    keywords = _keywords(options, "return_softmax_lse")
    for name in "kv" if "k_scale" in options else "":
        keywords[f"{name}_descale"] = options[f"{name}_scale"].expand(len(q), k.shape[2]).contiguous()
    returned = trial.subject(_by_token(trial, q), k, v, cache_seqlens=lengths, block_table=table, **keywords)
    return _results(returned, options, out=_by_head)


def _by_token(trial: Trial, tensor: Tensor) -> Tensor:
    """A placed operand has its layout in this form already. One that a law has derived becomes contiguous."""
    return tensor.transpose(1, 2) if trial.name_of(tensor) else tensor.transpose(1, 2).contiguous()


def _by_head(out: Tensor) -> Tensor:
    return out.transpose(1, 2) if out.ndim == 4 else out


def _keywords(options: dict[str, Any], asks_for_lse: str) -> dict[str, Any]:
    keywords = {_NAMES[name]: value for name, value in options.items() if name in _NAMES}
    if window := options.get("window"):
        keywords["window_size"] = tuple(-1 if side is None else side for side in window)
    return keywords | {asks_for_lse: True} if options.get("return_lse") else keywords


def _results(
    returned: Any,
    options: dict[str, Any],
    out: Callable[[Tensor], Tensor] = lambda out: out,
    lse: Callable[[Tensor], Tensor] = lambda lse: lse,
) -> Any:
    """Anything unexpected is passed on as it is, for the signature check to name."""
    if not options.get("return_lse"):
        return out(returned) if isinstance(returned, Tensor) else returned
    match returned:
        case (Tensor() as output, Tensor() as sums, *_):
            empty = sums == math.inf  # a row without keys
            return out(output), lse(sums.masked_fill(empty, -math.inf) if empty.any() else sums)
    return returned
