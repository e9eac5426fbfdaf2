"""Run the attention of Hugging Face models on rudnn: call `register()`, then pass `attn_implementation="rudnn"`."""

import warnings
from typing import Any

import torch

import rudnn

try:
    import transformers
    from transformers.masking_utils import sdpa_mask
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs Hugging Face transformers: pip install 'rudnn[transformers]'", name=error.name
    ) from error

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="rudnn"` available to every model. Calling it again changes nothing."""
    transformers.AttentionInterface.register("rudnn", _attend)
    # Without a mask function of the same name, transformers drops padding silently.
    transformers.AttentionMaskInterface.register("rudnn", _build_mask)


def _build_mask(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """Build the boolean mask of one forward pass, and prepare it once for all the layers that share it.

    Models slice masks and `generate` inspects them, so the result must be a tensor. The prepared form rides on that
    very tensor with its version: a mask derived from it lacks the attribute, and one edited in place outdates it.
    """
    if _has_own_attention(type(kwargs.get("config"))):
        raise ValueError(
            f"{kwargs['config'].model_type} models do not use transformers' AttentionInterface, so they cannot run "
            'with attn_implementation="rudnn"; use "eager"'
        )
    if torch.compiler.is_compiling():
        return sdpa_mask(*args, **kwargs)
    with torch.inference_mode(False):  # inference tensors keep no version
        mask = sdpa_mask(*args, **kwargs)
    if mask is not None:
        mask._rudnn_prepared = (mask._version, rudnn.prepare_mask(mask))
    return mask


@torch.compiler.assume_constant_result
def _has_own_attention(config_type: type) -> bool:
    """Such a model would never call rudnn, yet would add our boolean mask to its scores and lose causality."""
    model = transformers.MODEL_MAPPING.get(config_type, None)
    return isinstance(model, type) and not model._can_set_attn_implementation()  # type: ignore[attr-defined]


def _prepared_or_plain(mask: torch.Tensor) -> Any:
    if torch.compiler.is_compiling() or not hasattr(mask, "_rudnn_prepared"):
        return mask
    version, prepared = mask._rudnn_prepared
    return prepared if version == mask._version else mask


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """One layer's attention: operands of (B, H, L, D) give (B, L, H, D), and no weights."""
    if kwargs.get("sinks") is not None:
        raise NotImplementedError(
            'this model has a sink for each query (`sinks`); attn_implementation="rudnn" takes one a head (`s_aux`)'
        )
    if kwargs.get("output_attentions"):
        warnings.warn('rudnn never forms attention weights; use attn_implementation="eager" for them', stacklevel=2)

    bias = position_bias
    masking: dict[str, Any] = {}
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        masking = _implied_masking(query.shape[2], is_causal, sliding_window)
    elif attention_mask.dtype == torch.bool:  # a mask already holds the causal rule and the window
        masking = {"mask": _prepared_or_plain(attention_mask)}
    else:
        bias = attention_mask if bias is None else bias + attention_mask
    if bias is not None and bias.dtype != query.dtype:
        bias = bias.float()
    if query.shape[0] == 1:  # learned queries serve the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)

    output = rudnn.attention(
        query, key, value, bias=bias, scale=scaling, softcap=softcap, sinks=s_aux, dropout_p=dropout, **masking
    )
    return output.transpose(1, 2).contiguous(), None


def _implied_masking(queries: int, is_causal: bool, sliding_window: int | None) -> dict[str, Any]:
    """What transformers means by no mask: a lone query is the newest token, and a prefill starts at key 0."""
    window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    if is_causal and queries > 1:
        return {"causal": True, "window": window}
    return {"window": window, "align": "lower_right"}
