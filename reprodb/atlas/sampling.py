"""Pooling, resizing, gathering and scattering."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reprodb.case import Case
from reprodb.portable import portable_fill

from .parts import BF16, F32, integers, layer, leaf, unary


def _resize(mode: str, dtype: torch.dtype = F32, **options: Any) -> Case:
    return unary(
        lambda x: F.interpolate(x, (19, 8), mode=mode, **options), 1, 3, 11, 13, dtype=dtype
    )


def _resize_image(mode: str) -> Case:
    image = integers("image", 256, 1, 3, 20, 22).to(torch.uint8)
    return Case(lambda x: F.interpolate(x, (7, 35), mode=mode), image)


def max_pool() -> Case:
    return layer(nn.MaxPool2d(3, 2, 1), 1, 3, 9, 9)


def avg_pool() -> Case:
    return layer(nn.AvgPool2d(3, 2, 1), 1, 3, 9, 9)


def avg_pool_bf16() -> Case:
    return layer(nn.AvgPool2d(3, 2, 1), 1, 3, 9, 9, dtype=BF16)


def adaptive_avg_pool() -> Case:
    return layer(nn.AdaptiveAvgPool2d((3, 4)), 1, 3, 11, 13)


def resize_nearest() -> Case:
    return _resize("nearest")


def resize_bilinear() -> Case:
    return _resize("bilinear")


def resize_bilinear_bf16() -> Case:
    return _resize("bilinear", BF16)


def resize_bicubic() -> Case:
    return _resize("bicubic")


def resize_antialiased() -> Case:
    return _resize("bilinear", antialias=True)


def resize_bilinear_image() -> Case:
    return _resize_image("bilinear")


def resize_bicubic_image() -> Case:
    return _resize_image("bicubic")


def grid_sample() -> Case:
    def sample(image: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(image, grid, align_corners=False)

    return Case(sample, (leaf("image", 1, 2, 8, 8), leaf("grid", 1, 6, 6, 2, scale=0.5)))


def embedding() -> Case:
    return Case(portable_fill(nn.Embedding(12, 16)), integers("tokens", 12, 200))


def embedding_bag_mean() -> Case:
    return Case(portable_fill(nn.EmbeddingBag(12, 16)), integers("tokens", 12, 8, 25))


def gather() -> Case:
    return Case(lambda x, at: x.gather(1, at), (leaf("x", 6, 10), integers("at", 10, 6, 40)))


def scatter_add() -> Case:
    def scatter(into: Tensor, at: Tensor, source: Tensor) -> Tensor:
        return into.scatter_add(0, at, source)

    return Case(scatter, (leaf("into", 5, 4), integers("at", 5, 60, 4), leaf("source", 60, 4)))


def index_add_bf16() -> Case:
    rows = leaf("into", 5, 8, dtype=BF16), integers("at", 5, 30), leaf("new", 30, 8, dtype=BF16)
    return Case(lambda into, at, new: into.index_add(0, at, new), rows)


def index_repeated_rows() -> Case:
    """Enough repeats for several threads to add to one row of the gradient at once."""
    return Case(lambda x, at: x[at], (leaf("x", 10, 24), integers("at", 10, 6000)))
