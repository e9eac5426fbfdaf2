"""Tiny random models of any architecture in transformers, made by shrinking its default configuration."""

import copy
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

_FAMILIES = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_SPEECH_SEQ_2_SEQ")
_FAMILIES += ("MODEL_FOR_CAUSAL_LM", "MODEL")
_MOST_PARAMETERS = 40_000_000
_LAYERS = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
# A setting takes the value of the first pattern that its whole name matches. Windows are shorter than the texts.
_SIZES = {
    _LAYERS: 2,
    r"(linear|mamba|ssm)_.*|index(er)?_.*heads|upsample_groups": None,
    r".*(key_value|kv)_heads": 2,
    r".*heads?": 2,
    r"(qk_rope_head|rotary)_dim|qk_nope_head_dim": 8,
    r"qk_head_dim|.*head_(dim|size)|d_kv|kv_channels": 16,
    r".*(intermediate|ffn|_ff|inner|mlp_dim|feed_forward).*": 32,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd|projection_dim|rank)|dim": 32,
    r".*vocab_size.*": 64,
    r".*experts_per_tok.*|moe_top_?k|moe_k|top_k.*": 2,
    r"n_group|topk_group|.*shared_experts?|first_k_dense_replace|num_dense_layers": 1,
    r".*experts": 4,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 4,
    r"max_position_embeddings|n_positions": 128,
    r"max_source_positions": 22,
    r"num_frames": 2,
    r"mm_tokens_per_image": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_UNSET = r"head_dim|num_key_value_heads|vocab_size|n_(routed|shared)_experts|num_experts_per_tok|sliding_window"
# What shrinking by name does not reach.
_CHANGES = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 32,
        "global_head_dim": 16,
    },
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 16, "attn_layer_indices": [1], "mamba_chunk_size": 8},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "chameleon": {"vocabulary_map": {"<image>": 63}},
    "embedding_gemma2_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "glm5_next_text": {"index_topk": 8, "index_kpool": 2},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 16, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"layers_block_type": ["full_attention", "mlp"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "minimax_m3_vl_text": {
        "layer_types": ["minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
}


def architectures():
    """The model types that an Auto class can build, and whose code calls the attention interface."""
    folder = Path(transformers.__file__).parent / "models"
    for kind in sorted({kind for family in _FAMILIES for kind in getattr(modeling_auto, f"{family}_MAPPING_NAMES")}):
        files = (folder / configuration_auto.model_type_to_module_name(kind)).glob("modeling_*.py")
        if any("ALL_ATTENTION_FUNCTIONS" in file.read_text() for file in files):
            yield kind


def tiny_config(kind, widening, fills):
    """Heads have 16 channels times `widening`. Some rotary embeddings work only at the usual 128.

    With `fills`, sizes that are None by default get a value too.
    """
    return _shrunk(transformers.AutoConfig.for_model(kind), widening, fills)


def _shrunk(config, widening, fills):
    settings = {}
    known = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for name in known.keys() & inspect.signature(type(config)).parameters.keys():
        value = vars(config).get(name, known[name])
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, widening, fills).to_dict()
        elif type(value) is int and re.fullmatch(r".*token_(id|index)", name):
            settings[name] = value if value < 4 else 63 if name.startswith("image_token") else 60 + len(name) % 3
        elif (type(value) is int and value > 0) or (value is None and fills and re.fullmatch(_UNSET, name)):
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
            if size is not None:
                settings[name] = size * widening if size in (8, 16, 32) else size
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
    if type(known.get("patch_size")) is int and type(known.get("image_size")) is int:
        settings["image_size"] = 4 * known["patch_size"]
    return type(config)(**settings | _CHANGES.get(config.model_type, {}))


def model_class(config):
    mappings = (getattr(modeling_auto, f"{family}_MAPPING") for family in _FAMILIES)
    found = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)
    return found[0] if isinstance(found, tuple) else found


def eager_model(config):
    """Its weights are large enough for every layer to move the result, even behind a gate that starts at zero."""
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in _built(config, "eager").parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model = _built(config, "eager")
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if parameter.dim() > 1 and parameter.numel():
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def rudnn_model(config, eager):
    model = _built(config, "rudnn")
    model.load_state_dict(eager.state_dict())
    return model


def _built(config, implementation):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    return model_class(config)._from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()


def takes(model, name):
    return name in inspect.signature(model.forward).parameters


def inputs(model, tokens):
    """Text where the model takes it, and whatever else it needs, with an item for each row of `tokens`."""
    needed = {name for name, each in inspect.signature(model.forward).parameters.items() if each.default is each.empty}
    given = {name: tokens for name in ("input_ids", "qformer_input_ids") if takes(model, name)}
    if takes(model, "decoder_input_ids"):
        given["decoder_input_ids"] = tokens.flip(0)
    generator = torch.Generator().manual_seed(0)
    if "grid_thw" in needed:
        return _patches(model, generator)
    for name, shape in _shapes(model.config).items():
        beside_text = name == "pixel_values" and not model.can_generate()
        if takes(model, name) and (name in needed or name == model.main_input_name or beside_text):
            given[name] = torch.randn(len(tokens), *shape, generator=generator)
    if "input_features_mask" in needed:
        given["input_features_mask"] = torch.ones(len(tokens), 44, dtype=torch.long)
    return given


def with_an_image(model, tokens, places):
    """A text of one row, after `places` tokens that stand for an image."""
    given = {"input_ids": torch.cat([tokens[:, :1], torch.full((1, places), model.config.image_token_id), tokens], 1)}
    generator = torch.Generator().manual_seed(0)
    if takes(model, "image_grid_thw"):
        given["pixel_values"] = torch.randn(16, _patch_width(model.config), generator=generator)
        given["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    else:
        given["pixel_values"] = torch.randn(1, *_shapes(model.config)["pixel_values"], generator=generator)
    for name in ("token_type_ids", "mm_token_type_ids"):
        if takes(model, name):
            given[name] = (given["input_ids"] == model.config.image_token_id).long()
    return given


def _patch_width(config):
    return 3 * _setting(config, 1, "temporal_patch_size") * _setting(config, 16, "patch_size") ** 2


def _setting(config, default, *names):
    parts = [getattr(config, part, None) for part in ("vision_config", "encoder_config", "audio_config")]
    found = (getattr(part, name, None) for part in (*parts, config) for name in names)
    return next(filter(None, found), default)


def _shapes(config):
    side, frames = _setting(config, 64, "image_size"), _setting(config, None, "num_frames")
    image = (_setting(config, 3, "num_channels"), *((side, side) if isinstance(side, int) else side))
    bins = _setting(config, 80, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    whisper_like = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
    return {
        "pixel_values": (frames, *image) if frames else image,
        "pixel_values_videos": (frames or 2, *image),
        "input_values": (3520,),
        "input_features": (bins, 2 * config.max_source_positions) if whisper_like else (44, bins),
        "query_embeds": (5, _setting(config, 32, "hidden_size")),
    }


def _patches(model, generator):
    """Two images of 4 × 4 and 2 × 4 patches, packed end to end."""
    name, width = next(iter(inspect.signature(model.forward).parameters)), _patch_width(model.config)
    return {name: torch.randn(24, width, generator=generator), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
