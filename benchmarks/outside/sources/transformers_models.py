"""Architectures from the auto classes of transformers, each shrunk by the same rules."""

from __future__ import annotations

import copy
import functools
import inspect
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.outside.bugs import Built

_HEADS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForCTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
# All of them would take too long. A checksum picks half, and the same ones in every release.
ENTRIES = sorted(
    {name for names in _HEADS.values() for name in names if zlib.crc32(name.encode()) % 2 == 0}
)

_MAX_ELEMENTS = 10**6
_SIZES = {
    key: size
    for size, keys in {
        1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
        2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
        "num_encoder_layers num_decoder_layers num_attention_heads num_heads n_head n_heads "
        "encoder_attention_heads decoder_attention_heads num_key_value_heads num_kv_heads "
        "num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
        "num_conv_pos_embedding_groups",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts",
        8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state chunk_size "
        "mamba_chunk_size num_conv_pos_embeddings",
        16: "head_dim d_kv d_head v_head_dim kv_channels kv_lora_rank q_lora_rank "
        "linear_key_head_dim linear_value_head_dim",
        32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim "
        "word_embed_proj_dim pooler_hidden_size output_hidden_size projection_dim",
        48: "intermediate_size d_ff d_inner dff ffn_dim ffn_hidden_size encoder_ffn_dim "
        "decoder_ffn_dim hidden_dim moe_intermediate_size shared_expert_intermediate_size "
        "shared_intermediate_size intermediate_size_mlp",
        64: "image_size max_position_embeddings n_positions",
        128: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size",
    }.items()
    for key in keys.split()
}
_WIDTHS = ("hidden_sizes", "conv_dim", "embed_dims", "neck_hidden_sizes")
_ABSENT = object()
# What the rules cannot work out, for kinds of layer that would otherwise be missing.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SWIN = {"depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
_BY_NAME: dict[str, dict[str, Any]] = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 16},
    "mobilenet_v2": {"depth_multiplier": 0.1, "finegrained_output": False},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
    "swin": _SWIN,
    "swinv2": _SWIN,
}


def _smaller(key: str, value: Any) -> Any:
    """What to pass in place of a default, or `_ABSENT`."""
    if isinstance(value, transformers.PreTrainedConfig):
        return _shrunk(value)
    if type(value) is int and key in _SIZES:
        return min(value, _SIZES[key])
    if type(value) is int and key.endswith(("_token_id", "_token_index")):
        return min(value, 3)
    if isinstance(value, (list, tuple)) and all(type(item) is int for item in value):
        if key in _WIDTHS:
            return [max(item // 8, 8) for item in value]
        if key == "depths":
            return [1] * len(value)
    return _ABSENT


def _shrunk(default: Any) -> Any:
    """Built anew, so that whatever the configuration derives from its sizes follows them."""
    accepted = inspect.signature(type(default).__init__).parameters
    given = {key: _smaller(key, value) for key, value in vars(default).items() if key in accepted}
    given = {key: value for key, value in given.items() if value is not _ABSENT}
    return type(default)(**{**given, **_BY_NAME.get(default.model_type, {})})


def _auto_class(entry: str) -> Any:
    return getattr(transformers, next(head for head, names in _HEADS.items() if entry in names))


@functools.cache
def _configuration(entry: str) -> Any:
    config = _shrunk(transformers.AutoConfig.for_model(entry))
    with torch.random.fork_rng([]), torch.device("meta"):
        model = _auto_class(entry).from_config(copy.deepcopy(config))
    size = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    if size > _MAX_ELEMENTS:
        raise ValueError(f"shrinking leaves {size:,} weights")
    return config


def _inputs(model: Any) -> dict[str, torch.Tensor]:
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        config = getattr(config, "vision_config", config)
        side = getattr(config, "image_size", 64)
        sides = (side, side) if isinstance(side, int) else side
        return {name: torch.randn(2, getattr(config, "num_channels", 3), *sides)}
    if name == "input_values":
        return {name: torch.randn(2, 2000)}
    tokens = torch.randint(4, 24, (2, 8))
    decoder = {"decoder_input_ids": tokens.flip(1)} if config.is_encoder_decoder else {}
    return {"input_ids": tokens, **decoder}


def samples(entry: str) -> Iterator[Built]:
    config = copy.deepcopy(_configuration(entry))
    model = _auto_class(entry).from_config(config, dtype=torch.float32).eval()
    yield model, _inputs(model)
