"""Run the attention of Hugging Face models on rudnn: call `register()`, then pass `attn_implementation="rudnn"`."""

import warnings
from typing import Any

import torch
from torch import Tensor

import rudnn

try:
    import transformers

    from rudnn.integrations._transformers_masks import build_mask, built, expects_eager_masks
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs Hugging Face transformers: pip install 'rudnn[transformers]'", name=error.name
    ) from error

__all__ = ["register"]

# Models hand their own keywords on to every layer. These are spent before attention, or only select what is returned.
_HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "grid_thw",
        "image_grid_thw",
        "image_sizes",
        "input_ids",
        "interpolate_pos_encoding",
        "labels",
        "logits_to_keep",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "token_type_ids",
        "use_cache",
        "video_grid_thw",
    }
)


def register() -> None:
    """Make `attn_implementation="rudnn"` available to every model. Calling it again changes nothing."""
    transformers.AttentionInterface.register("rudnn", _attend)
    # Without a mask function of the same name, transformers drops padding silently.
    transformers.AttentionMaskInterface.register("rudnn", build_mask)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    seq_idx: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """One layer's attention: operands of (B, H, L, D) give (B, L, H, D), and no weights."""
    flattened = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if attention_mask is not None and not flattened and seq_idx is None:
        others.pop("indices", None)  # sparse models put their choice of keys in the mask too, heedless of documents
    _refuse_unknown(module, others)
    if output_attentions:
        warnings.warn('rudnn never forms attention weights; use attn_implementation="eager" for them', stacklevel=2)
    if query.shape[0] == 1 != key.shape[0]:  # learned queries serve the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
    record = built(attention_mask)
    rule = record.rule if record else None
    if attention_mask is None:
        rule = _implied_rule(module, query.shape[2], key.shape[2], is_causal, sliding_window)

    apart = None
    if flattened:
        starts = _document_starts(module, query, key, cu_seq_lens_q, cu_seq_lens_k)
        if rule is not None and position_bias is None and sinks is None:
            # A length that is a tensor would have to be read from the device, and a hint is not worth that.
            most_q, most_k = (n if isinstance(n, int) else query.shape[2] for n in (max_length_q, max_length_k))
            q, k, v = (operand[0].transpose(0, 1) for operand in (query, key, value))
            output = rudnn.varlen_attention(q, k, v, starts[0], starts[1], most_q, most_k, **rule, **options)
            return output.contiguous()[None], None
        tokens = torch.arange(query.shape[2], device=query.device)
        rows, cols = (torch.bucketize(tokens, edges, right=True) for edges in starts)
        apart = rows[:, None] != cols
    elif seq_idx is not None and not (record and record.separates_documents):
        if not seq_idx.shape[-1] == query.shape[2] == key.shape[2]:
            raise _refusal(module, "`seq_idx` does not have an entry for each of its queries and keys")
        apart = seq_idx[:, None, :, None] != seq_idx[:, None, None, :]
    if apart is not None and record and "chunked_overlay" in record.parts and not record.separates_documents:
        raise _refusal(module, "its chunks do not start anew with each document unless use_cache=False")

    options |= _masking(query, attention_mask, rule, position_bias, apart)
    if sinks is None:
        output = rudnn.attention(query, key, value, **options)
    else:  # one more score for each query, which takes its share of the row's weight
        output, lse = rudnn.attention(query, key, value, **options, return_lse=True)
        output = (output * torch.sigmoid(lse[..., None] - sinks)).to(output.dtype)
    return output.transpose(1, 2).contiguous(), None


def _refusal(module: torch.nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="rudnn" cannot run {type(module).__name__}: {reason}; use "eager"')


def _refuse_unknown(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in _HARMLESS:
            raise _refusal(module, f"it passes `{name}`, which rudnn does not apply and which may change the result")


def _document_starts(
    module: torch.nn.Module, query: Tensor, key: Tensor, of_queries: Tensor | None, of_keys: Tensor | None
) -> tuple[Tensor, Tensor]:
    if of_queries is None or of_keys is None:
        raise _refusal(module, "it passes only one of `cu_seq_lens_q` and `cu_seq_lens_k`")
    if query.shape[0] != 1 or query.shape[2] != key.shape[2]:
        sizes = f"{query.shape[0]} rows of {query.shape[2]} queries and {key.shape[2]} keys"
        raise _refusal(module, f"a flattened batch must be one row with as many queries as keys, and it has {sizes}")
    return of_queries.to(query.device), of_keys.to(query.device)


def _implied_rule(
    module: torch.nn.Module, queries: int, keys: int, is_causal: bool | None, sliding_window: int | None
) -> dict[str, Any]:
    """What no mask means: the queries are the newest tokens, and the layer says what they see."""
    if expects_eager_masks(type(getattr(module, "config", None))):
        return {}
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    return {"causal": bool(causal), "window": window, "align": "upper_left" if queries == keys else "lower_right"}


def _masking(
    query: Tensor, mask: Tensor | None, rule: dict[str, Any] | None, bias: Tensor | None, apart: Tensor | None
) -> dict[str, Any]:
    """Options of `rudnn.attention`. A mask already holds the causal rule and the window."""
    options = dict(rule or {}) if mask is None else {}
    if mask is not None and mask.is_floating_point():
        bias = mask if bias is None else bias + mask
        mask = None
    if apart is not None:
        mask = ~apart if mask is None else mask & ~apart
    record = built(mask)
    options["mask"] = record.prepared if record else mask
    options["bias"] = bias if bias is None or bias.dtype == query.dtype else bias.float()
    return options
