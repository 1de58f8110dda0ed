"""Letting go of large outputs before the backward pass, which needs as much memory again."""

from __future__ import annotations

from typing import Any, Callable, Mapping, MutableMapping

import torch

from reprodb.schema.tensor_ids import TensorId
from reprodb.worker import tensors
from reprodb.worker.case.gradient_hooks import Sink
from reprodb.worker.witness.call import is_real

Fill = Callable[[str, torch.Tensor], torch.Tensor]
_LARGE = 2**22  # elements


def is_large(tensor: torch.Tensor) -> bool:
    with tensors.unobserved():
        return type(tensor) is torch.Tensor and is_real(tensor) and tensor.numel() >= _LARGE


def hand_over(results: MutableMapping[TensorId, torch.Tensor], sink: Sink) -> None:
    """Give the large ones to `sink`, and drop them. Autograd keeps any that it needs."""
    with tensors.unobserved():
        for name in [name for name, tensor in results.items() if is_large(tensor)]:
            sink(name, tensors.dense({name: results.pop(name)})[name])


def stand_ins(roots: Mapping[TensorId, torch.Tensor], fill: Fill) -> dict[TensorId, torch.Tensor]:
    """A scalar in place of each large root. Its backward pass has `fill` write the root's seed."""
    stand_in: Callable[..., torch.Tensor] = _Seed.apply
    return {
        name: stand_in(root, name, fill) if is_large(root) and root.grad_fn else root
        for name, root in roots.items()
    }


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, root: torch.Tensor, name: str, fill: Fill) -> torch.Tensor:
        with tensors.unobserved():
            ctx.seed = name, fill, root.shape, torch.empty_like(root).stride()
            return root.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        name, fill, shape, strides = ctx.seed
        with tensors.unobserved():
            return fill(name, gradients[0].new_empty_strided(shape, strides)), None, None
