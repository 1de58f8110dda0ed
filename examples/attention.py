"""Attention with three projections, and the same with one. The README compares the two."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn


class Separate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.proj = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.q(x) @ self.k(x).mT / 32**0.5
        return self.proj(scores.softmax(-1) @ self.v(x))


class Fused(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


def separate() -> tuple[nn.Module, torch.Tensor]:
    return Separate(), torch.randn(2, 10, 32)


def fused() -> tuple[nn.Module, torch.Tensor]:
    return Fused(), torch.randn(2, 10, 32)
