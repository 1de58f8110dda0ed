"""Handing over each large gradient as soon as it is complete, so that they never pile up."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator, Mapping

import torch

from reprodb.schema.tensor_ids import TensorId
from reprodb.worker import tensors

Sink = Callable[[TensorId, torch.Tensor], None]
LARGE = 2**18  # elements


@contextlib.contextmanager
def streaming(leaves: Mapping[TensorId, torch.Tensor], sink: Sink | None) -> Iterator[None]:
    """During a backward pass, give these leaves' gradients to `sink` and drop them.

    One that is accumulated twice, as under reentrant checkpointing, arrives twice and in parts.
    """

    def hand_over(name: TensorId, leaf: torch.Tensor) -> None:
        with tensors.unobserved():
            if sink and leaf.grad is not None and leaf.grad.layout == torch.strided:
                sink(name, leaf.grad.detach())
                leaf.grad = None

    if sink is None:
        yield
        return
    with contextlib.ExitStack() as hooks:
        for name, leaf in leaves.items():
            with tensors.unobserved():
                if leaf.numel() >= LARGE and leaf.requires_grad and leaf.is_leaf:
                    hook = functools.partial(hand_over, name)
                    hooks.callback(leaf.register_post_accumulate_grad_hook(hook).remove)
        yield
