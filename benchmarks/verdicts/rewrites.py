"""Changes to a model that leave its function as it was."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.verdicts.bugs import Inapplicable


def _each(model: nn.Module, kind: type, forward: Callable[..., Tensor]) -> nn.Module:
    found = [module for module in model.modules() if type(module) is kind]
    if not found:
        raise Inapplicable
    for module in found:
        module.forward = lambda x, module=module: forward(module, x)
    return model


def _split_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    """Two halves of the inner dimension, as tensor parallelism computes it."""
    half = x.shape[-1] // 2
    first = F.linear(x[..., :half], linear.weight[:, :half], linear.bias)
    return first + F.linear(x[..., half:], linear.weight[:, half:])


def _spelled_out_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + norm.eps)
    return (unit * norm.weight + norm.bias).to(x.dtype)


def channels_last(model: nn.Module) -> nn.Module:
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        raise Inapplicable
    return model.to(memory_format=torch.channels_last)


REWRITES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "split_linear": lambda model: _each(model, nn.Linear, _split_linear),
    "spelled_out_norm": lambda model: _each(model, nn.LayerNorm, _spelled_out_norm),
    "channels_last": channels_last,
    "compile": torch.compile,
}
