"""Weights and inputs that have the same bits on every machine and in every release."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from reprodb.schema import sketch

T = TypeVar("T")


def portable_fill(target: T, *, key: str | None = None) -> T:
    """Overwrite a module's float parameters, or a float tensor, and return it.

    Values are uniform and depend only on `key`, the parameter's name and its shape. A tensor gets
    unit variance, a matrix 1 / fan-in, a vector named `weight` (a norm's gain) 1 +- 0.1, and any
    other vector +- 0.1.
    """
    import torch

    if isinstance(target, torch.Tensor):
        if key is None:
            raise TypeError(
                'portable_fill needs a key for a tensor, such as key="query". Without one, two '
                "tensors would get the same values, and swapping them would go unseen."
            )
        fill(target, key, math.sqrt(3), 0.0)
    elif isinstance(target, torch.nn.Module):
        for name, parameter in target.named_parameters():
            fill_parameter(parameter, key or "", name)
    else:
        raise TypeError(f"portable_fill takes a module or a tensor, not {type(target).__name__}")
    return target


def fill_parameter(parameter: Any, key: str, name: str) -> None:
    if not parameter.is_floating_point() or parameter.numel() == 0:
        return
    if parameter.dim() > 1:
        fill(parameter, f"{key}/{name}", math.sqrt(3 / parameter[0].numel()), 0.0)
    else:
        fill(parameter, f"{key}/{name}", 0.1, float(name.endswith("weight")))


def fill(tensor: Any, key: str, bound: float, centre: float) -> None:
    import torch

    if not tensor.is_floating_point():
        raise TypeError(f"portable_fill needs a float tensor, not {tensor.dtype}")
    # One multiplication, one addition and one cast: each is correctly rounded everywhere.
    whole = sketch.stream(f"reprodb fill {key}", 4 * tensor.numel()).view("<i4")
    values = (whole * (bound / 2**31) + centre).astype("float32")
    with torch.no_grad():
        tensor.copy_(torch.from_numpy(values).reshape(tensor.shape))
