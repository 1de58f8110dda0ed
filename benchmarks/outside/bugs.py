"""A source's sample as a case, with or without a planted bug."""

from __future__ import annotations

import itertools
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Built = tuple[Any, Any]  # a model and its inputs


def planted(source: ModuleType, entry: str, sample: int, output: float, gradient: float) -> Built:
    """Its float outputs are scaled by `output`, and the gradients that enter them by `gradient`."""
    model, inputs = next(itertools.islice(source.samples(entry), sample, None))

    def spoil(tensor: torch.Tensor) -> torch.Tensor:
        if output != 1 and (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor * output
        if gradient != 1 and tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda entering: entering * gradient)
        return tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(torch.Tensor, spoil, model(*args, **kwargs))

    return run, inputs
