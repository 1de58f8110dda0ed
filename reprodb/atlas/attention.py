"""Attention, with the masks that real models pass it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reprodb.case import Case
from reprodb.portable import portable_fill

from .parts import BF16, F32, layer, leaf, values


def _sdpa(tokens: int, dtype: torch.dtype = F32, heads: int = 2, **options: Any) -> Case:
    """A mask is an input like the rest, so that it is fingerprinted and follows --device."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, **keywords)

    tensors = {key: leaf(key, 1, heads, tokens, 8, dtype=dtype) for key in "qkv"}
    return Case(attend, {**tensors, **options})


def _band(tokens: int, width: int, padding: int = 0) -> Tensor:
    """Each token sees the `width` up to itself, but never the first `padding`."""
    visible = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - width)
    return visible & (torch.arange(tokens) >= padding)


def _encoder() -> nn.Module:
    return nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, activation="gelu", batch_first=True)


def sdpa() -> Case:
    return _sdpa(16)


def sdpa_bf16() -> Case:
    return _sdpa(16, BF16)


def sdpa_causal() -> Case:
    return _sdpa(40, is_causal=True)


def sdpa_causal_bf16() -> Case:
    return _sdpa(40, BF16, is_causal=True)


def sdpa_additive_bias() -> Case:
    return _sdpa(16, attn_mask=values("bias", 16, 16))


def sdpa_empty_rows() -> Case:
    """Left padding leaves the first queries with no key to attend to."""
    return _sdpa(16, attn_mask=_band(16, 16, padding=2))


def sdpa_lowest_float_mask() -> Case:
    """The same padding, written as the lowest float32 in an additive mask."""
    hidden = ~_band(16, 16, padding=2)
    return _sdpa(16, attn_mask=hidden * torch.finfo(F32).min)


def sdpa_long_window() -> Case:
    """Past 512 tokens, a local window hides a whole block of keys from some queries."""
    return _sdpa(576, heads=1, attn_mask=_band(576, 24))


def attention_by_hand() -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / 4).softmax(-1) @ v

    return Case(attend, tuple(leaf(key, 2, 8, 16) for key in "qkv"))


def multihead_attention() -> Case:
    module = portable_fill(nn.MultiheadAttention(16, 4, batch_first=True))
    return Case(module, tuple(leaf(key, 2, 6, 16) for key in "qkv"))


def transformer_layer() -> Case:
    return layer(_encoder(), 2, 6, 16)


def transformer_fast_path() -> Case:
    """Evaluation without gradients takes a fused kernel."""
    return Case(portable_fill(_encoder()).eval().requires_grad_(False), values("x", 2, 6, 16))
