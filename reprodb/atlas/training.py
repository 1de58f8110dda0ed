"""Optimizers, and what a seed draws."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from reprodb.case import Case
from reprodb.portable import portable_fill

from .parts import BF16, F32, values


def _fit(optimizer: Callable[..., Any], dtype: torch.dtype = F32, **options: Any) -> Case:
    """Five steps on a small regression."""
    model = portable_fill(nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 2))).to(dtype)
    return Case(
        model,
        values("x", 16, 8, dtype=dtype),
        loss=lambda output: (output - 1).square().mean(),
        optimizer=optimizer(model.parameters(), lr=0.01, **options),
        steps=5,
    )


def _drawn(draw: Callable[[Tensor], Tensor]) -> Case:
    """Each run is seeded, so the result follows torch's random stream."""
    return Case(draw, values("x", 8, 32))


def sgd_momentum() -> Case:
    return _fit(torch.optim.SGD, momentum=0.9, nesterov=True)


def adam() -> Case:
    return _fit(torch.optim.Adam)


def adamw_foreach() -> Case:
    return _fit(torch.optim.AdamW, foreach=True)


def rmsprop() -> Case:
    return _fit(torch.optim.RMSprop)


def sgd_fused_step_bf16() -> Case:
    """The weights after one fused update. Needs torch 2.4."""

    def update(weights: Tensor, slope: Tensor) -> Tensor:
        parameter = nn.Parameter(weights.clone())
        parameter.grad = slope.clone()
        torch.optim.SGD([parameter], lr=0.25, fused=True).step()
        return parameter.data

    return Case(update, (values("weights", 200, dtype=BF16), values("slope", 200, dtype=BF16)))


def random_uniform() -> Case:
    return _drawn(lambda x: x + torch.rand_like(x))


def random_normal() -> Case:
    return _drawn(lambda x: x + torch.randn_like(x))


def random_dropout() -> Case:
    return _drawn(lambda x: F.dropout(x, 0.25))


def random_permutation() -> Case:
    return _drawn(lambda x: x[:, torch.randperm(32, device=x.device)])


def random_truncated_normal() -> Case:
    return _drawn(lambda x: x + nn.init.trunc_normal_(torch.empty_like(x)))
