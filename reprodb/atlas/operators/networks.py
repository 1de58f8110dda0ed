"""Attention, convolutions, norms, recurrent layers, pooling and resizing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .rows import Input, Row, between, each, index, op, real, whole

LINE, IMAGE, VOLUME = real(3, 16, 50), real(3, 16, 13, 14), real(1, 4, 6, 7, 8)
FAR_IMAGE, TIED_IMAGE = real(3, 16, 13, 14, shift=300), whole(0, 2, 2, 3, 9, 9)
PIXELS = index(256, 1, 3, 20, 22).then(lambda x: x.to(torch.uint8))
GAIN, SHIFT = between(0.5, 1.5, 16), real(16, scale=0.1)
STATISTICS = SHIFT.fixed, GAIN.fixed


def _visible(tokens: int, width: int, padding: int = 0) -> Input:
    """Each token sees the `width` up to itself, but never the first `padding`."""
    at = torch.arange(tokens)
    age = at[:, None] - at
    return Input(lambda key, dtype: (age >= 0) & (age < width) & (at >= padding))


def _attend(q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, *mask, **options)


def _attention(on: str, shape: tuple[int, ...], *mask: Input, **options: Any) -> Row:
    qkv = [real(*shape)] * 3
    return op("scaled_dot_product_attention", *qkv, *mask, via=_attend, on=on, **options)


def _convolution(on: str, x: Input, *filters: int, **options: Any) -> Row:
    via = getattr(F, f"conv{len(filters) - 2}d")
    weights = real(*filters, scale=0.1), real(filters[0])
    return op("convolution", x, *weights, via=via, on=on, **options)


def _norms(on: str, x: Input) -> list[Row]:
    return [
        op("native_batch_norm", x, *STATISTICS, GAIN, SHIFT, True, via=F.batch_norm, on=on),
        op("native_group_norm", x, 4, GAIN, SHIFT, via=F.group_norm, on=on),
    ]


def _layer_norm(on: str, rows: int, width: int, **values: float) -> Row:
    weights = between(0.5, 1.5, width), real(width, scale=0.1)
    x = real(rows, width, **values)
    return op("native_layer_norm", x, [width], *weights, via=F.layer_norm, on=on)


def _rms_norm(x: Tensor, gain: Tensor, eps: float | None) -> Tensor:
    return F.rms_norm(x, [len(gain)], gain, eps)  # which torch has had since 2.4


def _lstm(x: Tensor, state: list[Tensor], weights: list[Tensor]) -> Any:
    return torch.lstm(x, state, weights, True, 1, 0.0, True, False, False)


def _resize(operator: str, x: Input, mode: str, on: str = "", **options: Any) -> Row:
    return op(operator, x, via=F.interpolate, on=on, scale_factor=1.7, mode=mode, **options)


def _linear(outputs: int, inputs: int) -> list[Input]:
    return [real(outputs, inputs, scale=0.2).fixed, real(outputs, scale=0.1).fixed]


_HEADS, _PADDED = (2, 2, 40, 16), _visible(40, 40, padding=3)
_LOWEST = Input(lambda key, dtype: (~_PADDED.make(key, dtype)).to(dtype) * torch.finfo(dtype).min)
_TOKENS, _NORM = real(2, 9, 16).fixed, [GAIN.fixed, SHIFT.fixed]
_PROJECTIONS = [*_linear(48, 16), *_linear(16, 16)]
_FUSED_HEADS = [*[_TOKENS] * 3, 16, 2, *_PROJECTIONS]
_FUSED_LAYER = [
    *_FUSED_HEADS[2:],
    True,
    False,
    1e-5,
    *_NORM * 2,
    *_linear(32, 16),
    *_linear(16, 32),
]
_HIDDEN = _visible(9, 9, padding=2).then(torch.logical_not)
_GATES = [real(80, 14, scale=0.2), real(80, 20, scale=0.2), real(80), real(80)]

ROWS = [
    _attention("", _HEADS),
    _attention("causal", _HEADS, is_causal=True),
    _attention("long", (1, 1, 300, 64), is_causal=True),
    _attention("masked", _HEADS, _visible(40, 9)),
    _attention("bias", _HEADS, real(40, 40).fixed),
    _attention("unfused", _HEADS[1:]),  # no fused kernel takes three dimensions
    _attention("empty_rows", _HEADS, _PADDED),
    _attention("unfused_empty_rows", _HEADS[1:], _PADDED),
    _attention("lowest_mask", _HEADS, _LOWEST.fixed),
    _attention("window", (1, 1, 576, 8), _visible(576, 24)),
    op("_native_multi_head_attention", *_FUSED_HEADS),
    op("_native_multi_head_attention", *_FUSED_HEADS, _HIDDEN, False, True, 0, on="empty_rows"),
    op("_transformer_encoder_layer_fwd", *_FUSED_LAYER),
    op("_transformer_encoder_layer_fwd", *_FUSED_LAYER, _HIDDEN, 0, on="empty_rows"),
    _convolution("", IMAGE, 24, 16, 3, 3, padding=1),
    _convolution("stem", real(2, 3, 32, 32), 16, 3, 7, 7, stride=2, padding=3),
    _convolution("one_image", real(1, 4, 10, 10), 6, 4, 3, 3),
    _convolution("pointwise", IMAGE, 24, 16, 1, 1),
    _convolution("depthwise", IMAGE, 16, 1, 5, 5, padding=2, groups=16),
    _convolution("channels_last", IMAGE.channels_last, 24, 16, 3, 3, padding=1),
    _convolution("1d", LINE, 24, 16, 3, dilation=2),
    _convolution("3d", VOLUME, 6, 4, 3, 3, 3),
    op("convolution", IMAGE, real(16, 5, 4, 4), via=F.conv_transpose2d, stride=2, on="transposed"),
    op("conv_tbc", real(20, 3, 8), real(3, 8, 6), real(6)),
    *_norms("", IMAGE),
    *_norms("1d", LINE),
    *_norms("channels_last", IMAGE.channels_last),
    *_norms("offset", FAR_IMAGE),
    op("native_batch_norm", IMAGE, *STATISTICS, GAIN, SHIFT, via=F.batch_norm, on="evaluation"),
    op("native_batch_norm", IMAGE, via=F.instance_norm, on="instance"),
    _layer_norm("", 40, 100),
    _layer_norm("wide", 9, 768),
    _layer_norm("narrow", 70, 16),
    _layer_norm("offset", 40, 100, shift=300),
    op("rms_norm", real(40, 100), between(0.5, 1.5, 100), 1e-6, via=_rms_norm),
    op("rms_norm", real(9, 16, scale=0.03), GAIN, None, via=_rms_norm, on="small"),
    op("_weight_norm_interface", real(16, 70), real(16, 1)),
    op("mkldnn_rnn_layer", real(15, 3, 14), [real(1, 3, 20)] * 2, _GATES, via=_lstm),
    *(
        row.with_strided_gradient
        for row in (
            _attention("", _HEADS),
            _convolution("", IMAGE, 24, 16, 3, 3),
            *_norms("", IMAGE),
            _layer_norm("", 40, 100),
            op("avg_pool2d", IMAGE, [2, 2]),
            op("max_pool2d_with_indices", IMAGE, 2, via=F.max_pool2d),
            _resize("upsample_bilinear2d", IMAGE, "bilinear"),
        )
    ),
    # Pooling.
    *each("avg_pool2d max_pool2d_with_indices", IMAGE, [3, 3], [2, 2], [1, 1]),
    *each("avg_pool2d max_pool2d_with_indices", IMAGE.channels_last, [2, 2], on="channels_last"),
    *each("_adaptive_avg_pool2d adaptive_max_pool2d", IMAGE, [3, 4]),
    *each("_adaptive_avg_pool3d adaptive_max_pool3d", VOLUME, [2, 3, 3]),
    *each("adaptive_max_pool2d max_pool2d_with_indices", TIED_IMAGE, [2, 2], on="ties"),
    op("avg_pool2d", IMAGE, [3, 3], [2, 2], [1, 1], True, False, on="ceiling"),
    op("avg_pool3d", VOLUME, [2, 3, 3], bf16=False),
    op("max_pool3d_with_indices", VOLUME, [2, 3, 3]),
    op("fractional_max_pool2d", IMAGE, [2, 2], [7, 8], between(0, 1, 3, 16, 2).fixed),
    op("fractional_max_pool3d", VOLUME, [2, 2, 2], [3, 4, 5], between(0, 1, 1, 4, 3).fixed),
    op("max_unpool2d", real(2, 3, 1, 1), index(9, 2, 3, 1, 1), [3, 3]),
    # Resizing.
    _resize("upsample_nearest1d", LINE, "nearest"),
    _resize("upsample_nearest2d", IMAGE, "nearest"),
    _resize("upsample_nearest3d", VOLUME, "nearest"),
    _resize("_upsample_nearest_exact1d", LINE, "nearest-exact"),
    _resize("_upsample_nearest_exact2d", IMAGE, "nearest-exact"),
    _resize("upsample_linear1d", LINE, "linear"),
    _resize("upsample_trilinear3d", VOLUME, "trilinear"),
    *(
        row
        for mode in ("bilinear", "bicubic")
        for row in (
            _resize(f"upsample_{mode}2d", IMAGE, mode),
            _resize(f"upsample_{mode}2d", IMAGE, mode, "corners", align_corners=True),
            _resize(f"upsample_{mode}2d", IMAGE.channels_last, mode, "channels_last"),
            _resize(f"upsample_{mode}2d", PIXELS, mode, "uint8", bf16=False),
            _resize(f"_upsample_{mode}2d_aa", IMAGE, mode, antialias=True, bf16=False),
            _resize(f"_upsample_{mode}2d_aa", PIXELS, mode, "uint8", antialias=True, bf16=False),
        )
    ),
    op("grid_sampler_2d", IMAGE, real(3, 6, 6, 2, scale=0.7), 0, 0, False),
    op("grid_sampler_2d", IMAGE, real(3, 6, 6, 2, scale=0.7), 2, 2, True, on="bicubic"),
    op("grid_sampler_2d", IMAGE, whole(-1, 1, 3, 6, 6, 2), 0, 1, True, on="bounds"),
    op("grid_sampler_3d", VOLUME, real(1, 3, 4, 5, 3, scale=0.7), 0, 0, False),
    op("affine_grid_generator", real(2, 2, 3), [2, 3, 9, 11], False),
]
