"""The denoisers and autoencoders of diffusers, a few channels wide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
from torch import randn

from benchmarks.outside.bugs import Built

_BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_CODEC = {
    **_BLOCKS,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_CROSS = {
    **_BLOCKS,
    "cross_attention_dim": 12,
    "attention_head_dim": 2,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "in_channels": 4}


def _steps() -> torch.Tensor:
    return torch.tensor([3, 40])


def _image() -> dict[str, Any]:
    return {"sample": randn(2, 3, 16, 16)}


def _conditioned(name: str, *shape: int) -> dict[str, Any]:
    return {name: randn(2, *shape), "timestep": _steps(), "encoder_hidden_states": randn(2, 5, 12)}


def _latents() -> dict[str, Any]:
    return _conditioned("hidden_states", 4, 8, 8)


def _video() -> dict[str, Any]:
    return _conditioned("hidden_states", 4, 2, 8, 8)


# A class's name, its arguments and its inputs.
ENTRIES: dict[str, tuple[dict[str, Any], Callable[[], dict[str, Any]]]] = {
    "UNet2DModel": (
        {
            **_BLOCKS,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        lambda: {**_image(), "timestep": _steps()},
    ),
    "UNet2DConditionModel": (
        {**_CROSS, "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        lambda: _conditioned("sample", 4, 8, 8),
    ),
    "ControlNetModel": (
        {**_CROSS, "conditioning_embedding_out_channels": (4, 8)},
        lambda: {**_conditioned("sample", 4, 8, 8), "controlnet_cond": randn(2, 3, 16, 16)},
    ),
    "T2IAdapter": (
        {"channels": [8, 16], "num_res_blocks": 1, "downscale_factor": 2},
        lambda: {"x": randn(2, 3, 16, 16)},
    ),
    "AutoencoderKL": (_CODEC, _image),
    "VQModel": ({**_CODEC, "num_vq_embeddings": 16}, _image),
    "AutoencoderTiny": (
        {
            "encoder_block_out_channels": (8, 8),
            "decoder_block_out_channels": (8, 8),
            "num_encoder_blocks": (1, 1),
            "num_decoder_blocks": (1, 1),
        },
        _image,
    ),
    "AutoencoderOobleck": (
        {
            "encoder_hidden_size": 8,
            "downsampling_ratios": [2, 4],
            "channel_multiples": [1, 2],
            "decoder_channels": 8,
            "decoder_input_channels": 4,
        },
        lambda: {"sample": randn(2, 2, 64)},
    ),
    "Transformer2DModel": (
        {**_HEADS, "norm_num_groups": 2, "cross_attention_dim": 12},
        _latents,
    ),
    "DiTTransformer2DModel": (
        {**_HEADS, "sample_size": 8, "num_embeds_ada_norm": 50},
        lambda: {
            "hidden_states": randn(2, 4, 8, 8),
            "timestep": _steps(),
            "class_labels": _steps(),
        },
    ),
    "PixArtTransformer2DModel": (
        {**_HEADS, "sample_size": 8, "cross_attention_dim": 16, "caption_channels": 12},
        _latents,
    ),
    "SD3Transformer2DModel": (
        {
            **_HEADS,
            "sample_size": 8,
            "joint_attention_dim": 12,
            "caption_projection_dim": 16,
            "pooled_projection_dim": 6,
            "pos_embed_max_size": 8,
        },
        lambda: {**_latents(), "pooled_projections": randn(2, 6)},
    ),
    "FluxTransformer2DModel": (
        {
            **_HEADS,
            "num_single_layers": 1,
            "joint_attention_dim": 12,
            "pooled_projection_dim": 6,
            "axes_dims_rope": (2, 2, 4),
        },
        lambda: {
            **_conditioned("hidden_states", 9, 4),
            "timestep": torch.rand(2),
            "pooled_projections": randn(2, 6),
            "img_ids": torch.arange(27.0).view(9, 3),
            "txt_ids": torch.zeros(5, 3),
        },
    ),
    "SanaTransformer2DModel": (
        {
            **_HEADS,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 8,
            "cross_attention_dim": 16,
            "caption_channels": 12,
            "sample_size": 8,
        },
        _latents,
    ),
    "WanTransformer3DModel": (
        {**_HEADS, "text_dim": 12, "freq_dim": 16, "ffn_dim": 24, "rope_max_seq_len": 16},
        _video,
    ),
    "CogVideoXTransformer3DModel": (
        {
            **_HEADS,
            "time_embed_dim": 8,
            "text_embed_dim": 12,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 5,
        },
        lambda: _conditioned("hidden_states", 2, 4, 8, 8),
    ),
}


def samples(entry: str) -> Iterator[Built]:
    arguments, inputs = ENTRIES[entry]
    model = getattr(diffusers, entry)(**arguments).eval()
    # A ControlNet's last layers start as zeros, which would hide all the rest.
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    yield model, inputs()
