"""The optimizers' kernels, and what a seed draws."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .rows import between, each, op, real

X, SHARE = real(31, 67).fixed, between(0.02, 0.98, 31, 67).fixed
SOME = [X, real(5).fixed]
POSITIVES = [between(0.05, 8, 31, 67).fixed, between(0.05, 8, 5).fixed]
RATE = POSITIVES[0]


def _fused(weights: Tensor, slopes: list[Tensor], optimizer: str, **options: Any) -> Tensor:
    parameter = nn.Parameter(weights.clone())
    stepper = getattr(torch.optim, optimizer)([parameter], lr=0.25, fused=True, **options)
    for slope in slopes:
        parameter.grad = slope.clone()
        stepper.step()
    return parameter.data


def _drawn(like: Tensor, *args: Any, factory: str) -> Tensor:
    dtype = {"dtype": like.dtype} if factory in ("rand", "randn") else {}
    drawn: Tensor = getattr(torch, factory)(*args, device=like.device, **dtype)
    return drawn


def _filled(x: Tensor, *args: float, method: str) -> Tensor:
    drawn: Tensor = getattr(torch.empty_like(x), f"{method}_")(*args)
    return drawn


_FILLS = {
    "cauchy": (),
    "exponential": (),
    "geometric": (0.3,),
    "log_normal": (),
    "normal": (),
    "random": (0, 100),
    "uniform": (),
}

ROWS = [
    *each("_foreach_abs _foreach_exp _foreach_neg _foreach_norm _foreach_sign", SOME),
    *each("_foreach_reciprocal _foreach_sqrt", POSITIVES),
    *each("_foreach_add _foreach_div _foreach_mul _foreach_sub", SOME, POSITIVES),
    *each("_foreach_add _foreach_div _foreach_mul", SOME, 0.3, on="scalar"),
    *each("_foreach_clamp_max _foreach_clamp_min _foreach_maximum _foreach_minimum", SOME, SOME),
    *each("_foreach_addcdiv _foreach_addcmul", SOME, SOME, POSITIVES, 0.3),
    op("_foreach_lerp", SOME, SOME, 0.1),
    op("_foreach_pow", POSITIVES, 0.3),
    op("_fused_sgd", X, [X] * 3, "SGD", via=_fused),
    op("_fused_sgd", X, [X] * 3, "SGD", via=_fused, momentum=0.9, on="momentum"),
    op("_fused_adam", X, [X] * 3, "Adam", via=_fused),
    op("_fused_adamw", X, [X] * 3, "AdamW", via=_fused),
    op("_fused_adagrad", X, [X] * 3, "Adagrad", via=_fused),
    # Each run is seeded, so these follow torch's random stream.
    *(op(name, X, *args, via=_filled, method=name) for name, args in _FILLS.items()),
    *(op(name, X, [31, 67], via=_drawn, factory=name) for name in ("rand", "randn")),
    op("randint", X, 100, [31, 67], via=_drawn, factory="randint", bf16=False),
    op("randperm", X, 300, via=_drawn, factory="randperm", bf16=False),
    *each("rand_like randn_like", X),
    op("randint_like", X, 100),
    op("bernoulli", SHARE),
    op("bernoulli", real(31, 67), 0.25, via=F.dropout, on="dropout"),
    op("native_dropout", real(31, 67), 0.25, True),
    op("multinomial", SHARE, 1),
    op("multinomial", SHARE, 9, True, on="replacement"),
    op("poisson", RATE),
    *each("_standard_gamma _sample_dirichlet", RATE, bf16=False),
    op("binomial", RATE.then(torch.ceil), SHARE, bf16=False),
]
