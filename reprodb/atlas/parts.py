"""What the cases are built from. Nothing here draws on torch's random numbers.

The families import this relatively, which is what makes a record hash it as their source.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn

from reprodb.case import Case
from reprodb.portable import portable_fill

F32, BF16 = torch.float32, torch.bfloat16


def values(key: str, *shape: int, dtype: torch.dtype = F32, scale: float = 1.0) -> Tensor:
    """Uniform around zero, with `scale` as the standard deviation."""
    return (portable_fill(torch.empty(shape), key=key) * scale).to(dtype)


def leaf(key: str, *shape: int, dtype: torch.dtype = F32, scale: float = 1.0) -> Tensor:
    """The same, with its gradient wanted."""
    return values(key, *shape, dtype=dtype, scale=scale).requires_grad_()


def integers(key: str, limit: int, *shape: int) -> Tensor:
    return values(key, *shape, scale=2.0**16).long() % limit


def layer(module: nn.Module, *shape: int, dtype: torch.dtype = F32, nhwc: bool = False) -> Case:
    """A module, in the mode it came in, on one input."""
    x = values("x", *shape, dtype=dtype)
    if nhwc:
        x = x.contiguous(memory_format=torch.channels_last)
    return Case(portable_fill(module).to(dtype), x.requires_grad_())


def unary(function: Callable[[Tensor], Any], *shape: int, dtype: torch.dtype = F32) -> Case:
    return Case(function, leaf("x", *shape, dtype=dtype))
