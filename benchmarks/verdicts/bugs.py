"""Planted bugs. Each alters one module, and returns that module's name and the phase it affects.

A bug raises Inapplicable where the model has no place for it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.verdicts.models import Model

Place = tuple[str, str]
Bug = Callable[[nn.Module, Model], Place]


class Inapplicable(Exception):
    pass


def _on_output(change: Callable[[Tensor], Tensor], phase: str = "forward") -> Bug:
    def plant(model: nn.Module, about: Model) -> Place:
        module = model.get_submodule(about.site)
        sound = module.forward
        module.forward = lambda *args: change(sound(*args))
        return about.site, phase

    return plant


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.change(gradient), None


def _on_gradient(change: Callable[[Tensor], Tensor]) -> Bug:
    return _on_output(lambda y: _InBackward.apply(y, change), "backward")


def _kernel(fault: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A fault that the float64 kernel does not share."""
    return lambda x: x if x.dtype == torch.float64 else fault(x)


def _lose_tail(y: Tensor) -> Tensor:
    """As when a vectorised loop forgets its remainder: the last eight elements stay zero."""
    keep = torch.ones(y.numel(), dtype=torch.bool, device=y.device)
    keep[-8:] = False
    return y * keep.view(y.shape)


def _swap_two(y: Tensor) -> Tensor:
    return torch.cat([y[..., :2].flip(-1), y[..., 2:]], -1)


def wrong_epsilon(model: nn.Module, about: Model) -> Place:
    norm = model.get_submodule(about.norm)
    name = "eps" if hasattr(norm, "eps") else "variance_epsilon"
    setattr(norm, name, getattr(norm, name) * 10)
    return about.norm, "forward"


def wrong_activation(model: nn.Module, about: Model) -> Place:
    module = model.get_submodule(about.activation)
    kind = type(module).__name__
    if kind == "ReLU":
        module.forward = lambda x: F.leaky_relu(x, 0.01)
    elif "SiLU" in kind:
        module.forward = F.hardswish
    else:
        form = "none" if kind.startswith("New") else "tanh"
        module.forward = lambda x: F.gelu(x, approximate=form)
    return about.activation, "forward"


def wrong_momentum(model: nn.Module, about: Model) -> Place:
    norm = model.get_submodule(about.norm)
    if not (norm.training and hasattr(norm, "momentum")):
        raise Inapplicable
    norm.momentum = 0.09
    return about.norm, "forward"


BUGS: dict[str, Bug] = {
    "epsilon": wrong_epsilon,
    "activation": wrong_activation,
    "momentum": wrong_momentum,
    "scale": _on_output(lambda y: y * 1.001),
    "swapped_index": _on_output(_swap_two),
    "dropout_on": _on_output(lambda y: F.dropout(y, 0.01)),
    "partial_detach": _on_gradient(lambda g: g * 0.99),
    "nan_gradient": _on_output(lambda y: y + (y - y).sqrt(), "backward"),
    "half_forward": _on_output(lambda y: y.half().to(y.dtype)),
    "half_backward": _on_gradient(lambda g: g.half().to(g.dtype)),
    "kernel_doubles_gradient": _on_gradient(_kernel(lambda g: 2 * g)),
    "kernel_loses_tail": _on_output(_kernel(_lose_tail)),
}
