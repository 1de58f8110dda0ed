"""Convolutions, norms, recurrent layers and activations."""

from __future__ import annotations

from torch import nn
from torch.nn import functional as F

from reprodb.case import Case
from reprodb.portable import portable_fill

from .parts import BF16, integers, layer, leaf, unary


def conv1d_pointwise() -> Case:
    return layer(nn.Conv1d(64, 32, 1), 3, 64, 80)


def conv2d() -> Case:
    return layer(nn.Conv2d(4, 6, 3, padding=1), 2, 4, 10, 10)


def conv2d_bf16() -> Case:
    return layer(nn.Conv2d(4, 6, 3, padding=1), 2, 4, 10, 10, dtype=BF16)


def conv2d_channels_last() -> Case:
    return layer(nn.Conv2d(4, 6, 3, stride=2), 2, 4, 11, 11, nhwc=True)


def conv2d_depthwise() -> Case:
    return layer(nn.Conv2d(8, 8, 5, padding=2, groups=8), 2, 8, 9, 9)


def conv2d_transposed() -> Case:
    return layer(nn.ConvTranspose2d(4, 3, 4, stride=2), 2, 4, 5, 5)


def conv3d_dilated() -> Case:
    return layer(nn.Conv3d(2, 4, 3, dilation=2), 2, 2, 7, 7, 7)


def batch_norm() -> Case:
    return layer(nn.BatchNorm2d(6), 4, 6, 7, 7)


def batch_norm_channels_last() -> Case:
    return layer(nn.BatchNorm2d(6), 4, 6, 7, 7, nhwc=True)


def batch_norm_bf16() -> Case:
    return layer(nn.BatchNorm2d(6), 4, 6, 7, 7, dtype=BF16)


def group_norm() -> Case:
    return layer(nn.GroupNorm(2, 8), 2, 8, 7, 7)


def group_norm_channels_last() -> Case:
    return layer(nn.GroupNorm(2, 8), 2, 8, 7, 7, nhwc=True)


def instance_norm() -> Case:
    return layer(nn.InstanceNorm1d(5, affine=True), 3, 5, 33)


def layer_norm() -> Case:
    return layer(nn.LayerNorm(100), 24, 100)


def layer_norm_bf16() -> Case:
    return layer(nn.LayerNorm(100), 24, 100, dtype=BF16)


def rms_norm_small_bf16() -> Case:
    """Activations small enough for the default epsilon to matter. Needs torch 2.4."""
    return Case(portable_fill(nn.RMSNorm(48)).to(BF16), leaf("x", 5, 48, dtype=BF16, scale=1 / 32))


def lstm() -> Case:
    return layer(nn.LSTM(6, 8), 10, 2, 6)


def gru() -> Case:
    return layer(nn.GRU(6, 8), 10, 2, 6)


def gru_bf16() -> Case:
    return layer(nn.GRU(6, 8), 10, 2, 6, dtype=BF16)


def rnn_tanh() -> Case:
    return layer(nn.RNN(6, 8), 10, 2, 6)


def gelu() -> Case:
    return unary(F.gelu, 7, 33)


def gelu_tanh_bf16() -> Case:
    return layer(nn.GELU("tanh"), 7, 33, dtype=BF16)


def silu() -> Case:
    return unary(F.silu, 7, 33)


def softshrink() -> Case:
    return unary(F.softshrink, 3, 7)


def clamp_on_its_bounds() -> Case:
    """Whole numbers, so that many lie exactly where the gradient is a matter of convention."""
    return Case(lambda x: x.clamp(1, 4), integers("x", 6, 200).float().requires_grad_())
