"""Small architectures that need only torch, and so run in every release."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = feed_forward

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        heads = [
            f(h).unflatten(-1, (4, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        ]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.norm2(x))


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, 6)
        self.experts = nn.ModuleList(mlp(width) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).float().softmax(-1).topk(2)
        result = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            if len(rows):
                share = expert(tokens[rows]) * gates[rows, slots, None]
                result.index_add_(0, rows, share.to(result.dtype))
        return result.view_as(x)


def language_model(feed_forward: type[Experts] | None = None, width: int = 48) -> nn.Module:
    blocks = [Block(width, (feed_forward or mlp)(width)) for _ in range(2)]
    head = nn.LayerNorm(width), nn.Linear(width, 97)
    return nn.Sequential(nn.Embedding(97, width), *blocks, *head)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def convnet() -> nn.Module:
    def unit(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(
        *unit(3), nn.MaxPool2d(2), Residual(*unit(16), *unit(16)), Residual(*unit(16)), *head
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(nn.Conv2d(n, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
            for n in (3, 16, 32)
        )
        self.out = nn.Conv2d(16, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        low = F.interpolate(self.middle(F.avg_pool2d(skip, 2)), scale_factor=2, mode="bilinear")
        return self.out(self.up(torch.cat([skip, low], 1)))


class Recurrent(nn.Module):
    def __init__(self, cell: type[nn.LSTM] | type[nn.GRU]) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), nn.GELU())
        self.rnn = cell(32, 24, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(48, 7)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(self.embed(x))[0]).log_softmax(-1)


class GraphNet(nn.Module):
    """Mean aggregation over edges or, with `attention`, a softmax over each node's edges."""

    def __init__(self, attention: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(n, 32) for n in (12, 32, 32))
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
        self.acts = nn.ModuleList(nn.ReLU() for _ in range(3))
        self.score = nn.Linear(64, 1) if attention else None
        self.head = nn.Linear(32, 6)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, sink = edges
        for index, layer in enumerate(self.layers):
            x = layer(x)
            weight = x.new_ones(len(sink), 1)
            if self.score is not None:
                pairs = torch.cat([x[source], x[sink]], 1)
                weight = F.leaky_relu(self.score(pairs), 0.2).exp().to(x.dtype)
            total = x.new_ones(len(x), 1).index_add(0, sink, weight)
            x = x.index_add(0, sink, x[source] * weight) / total
            x = self.acts[index](self.norms[index](x))
        return self.head(x)


class Transposed(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def mixer() -> nn.Module:
    layers = []
    for _ in range(2):
        layers.append(Residual(nn.LayerNorm(32), Transposed(mlp(20))))
        layers.append(Residual(nn.LayerNorm(32), mlp(32)))
    return nn.Sequential(nn.Linear(12, 32), *layers, nn.Linear(32, 9))


def temporal_convnet() -> nn.Module:
    def unit(step: int) -> nn.Module:
        conv = nn.Conv1d(24, 24, 3, padding=step, dilation=step)
        return Residual(conv, nn.BatchNorm1d(24), nn.ReLU())

    head = nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(24, 5)
    return nn.Sequential(nn.Conv1d(6, 24, 1), unit(1), unit(2), unit(4), *head)
