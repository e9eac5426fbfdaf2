"""The masks that transformers asks for at the start of a forward pass, and what the layers may know of them."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
import transformers
from transformers import masking_utils

import rudnn

_BY_POSITION = {
    "and_masks",
    "bidirectional_mask_function",
    "causal_mask_function",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_bidirectional_overlay",
    "sliding_window_overlay",
}


class Built(NamedTuple):
    """It rides on the mask's tensor, since models slice masks and `generate` inspects them."""

    version: int
    prepared: Any
    parts: frozenset[str]  # the names of the functions that transformers made the mask from, and "padding"
    local_size: int | None

    @property
    def separates_documents(self) -> bool:
        return "packed_sequence_mask_function" in self.parts

    @property
    def rule(self) -> dict[str, Any] | None:
        """Options of `varlen_attention` that hide the same keys within a document, if there are any."""
        if not self.parts <= _BY_POSITION:
            return None
        sides = {"sliding_window_overlay", "sliding_window_bidirectional_overlay"} & self.parts
        causal, size = "causal_mask_function" in self.parts, self.local_size
        if not sides:
            return {"causal": causal}
        if size is None or len(sides) > 1:
            return None
        return {"causal": causal, "window": (size - 1, None) if "sliding_window_overlay" in sides else (size, size)}


def built(mask: torch.Tensor | None) -> Built | None:
    """A mask derived from one of ours lacks the record, and one edited in place has outdated it."""
    if mask is None or torch.compiler.is_compiling() or not hasattr(mask, "_rudnn_built"):
        return None
    return mask._rudnn_built if mask._rudnn_built.version == mask._version else None


def build_mask(batch_size: int, q_length: int | None = None, kv_length: int = 0, **options: Any) -> torch.Tensor | None:
    """Build the mask of one forward pass, and prepare it once for all the layers that share it."""
    config = options.get("config")
    if _has_own_attention(type(config)):
        raise ValueError(
            f"{config.model_type} models do not use transformers' AttentionInterface, so they cannot run "  # type: ignore[union-attr]
            'with attn_implementation="rudnn"; use "eager"'
        )
    options |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    if expects_eager_masks(type(config)):
        return masking_utils.eager_mask(**options)
    # No mask must always mean that the queries are the newest tokens, even after a model has dropped the first ones.
    # So a prefill that leaves the end of a static cache empty gets a mask.
    if q_length != 1 and q_length != kv_length:
        options["allow_is_causal_skip"] = False
    if torch.compiler.is_compiling():
        return masking_utils.sdpa_mask(**options)
    with torch.inference_mode(False):  # inference tensors keep no version
        mask = masking_utils.sdpa_mask(**options)
    if mask is not None:
        parts = _parts(options.get("mask_function", masking_utils.causal_mask_function))
        parts |= set() if options.get("attention_mask") is None else {"padding"}
        mask._rudnn_built = Built(mask._version, rudnn.prepare_mask(mask), frozenset(parts), options.get("local_size"))
    return mask


def _parts(function: Any) -> set[str]:
    """transformers composes a mask from closures. Reading their names needs no look at the mask on the device."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return {"unknown"}
    parts = {function.__qualname__.partition(".")[0]}
    for cell in function.__closure__ or ():
        held = cell.cell_contents
        for inner in filter(callable, held if isinstance(held, tuple) else (held,)):
            parts |= _parts(inner)
    return parts


@functools.cache
def _models_of(config_type: type) -> list[Any]:
    """The classes that take this configuration. No Auto class lists those of a model's parts."""
    classes = [transformers.PreTrainedModel]
    for known in classes:
        classes += known.__subclasses__()
    return [model for model in classes if model.config_class is config_type]


@torch.compiler.assume_constant_result
def _has_own_attention(config_type: type) -> bool:
    """Such a model would never call rudnn, whatever its `attn_implementation` says."""
    models = _models_of(config_type)
    return bool(models) and not any(model._can_set_attn_implementation() for model in models)


@torch.compiler.assume_constant_result
def expects_eager_masks(config_type: type) -> bool:
    """A model that does not support "sdpa" may add its masks to scores, and need not say which layers are causal.

    Softcaps and sinks rule out "sdpa" too, but those models are written for FlashAttention and for outside backends.
    """
    models = _models_of(config_type)
    fused = (
        model._supports_sdpa or (model._supports_flash_attn and model._supports_attention_backend) for model in models
    )
    return bool(models) and not any(fused)
