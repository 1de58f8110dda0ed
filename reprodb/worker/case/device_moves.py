"""What a case written for the CPU needs, beyond `.to(device)`, to run on a GPU."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Mapping

import torch

from reprodb.schema.tensor_ids import Kind, TensorId

_MAX_TRIED = 8
_OWN_FORWARDS = (torch.nn.RNN.forward, torch.nn.LSTM.forward, torch.nn.GRU.forward)


def host_choices(state: Mapping[TensorId, torch.Tensor], error: Exception) -> list[set[TensorId]]:
    """After an error, the sets of tensors to try leaving on the CPU.

    Torch wants some lists of integers there, such as the lengths of a packed sequence. Mixed
    devices are the case's own fault, and would be one under `model.cuda()` too.
    """
    lists = [
        name
        for name, tensor in state.items()
        if name.kind is not Kind.PARAM and tensor.dim() <= 1 and tensor.dtype == torch.int64
    ]
    if "cpu" not in str(error).lower() or "same device" in str(error):
        return []
    choices = [{name} for name in lists[:_MAX_TRIED]]
    if len(lists) > 1:
        choices.append(set(lists))
    return choices


def allow_backward(modules: Iterable[torch.nn.Module]) -> None:
    """cuDNN's RNNs have none in eval mode."""
    for module in modules:
        own = isinstance(module, torch.nn.RNNBase) and type(module).forward in _OWN_FORWARDS
        if own and "forward" not in vars(module) and any(w.is_cuda for w in module.parameters()):
            module.forward = functools.partial(_differentiable, module)


def _differentiable(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Training mode without dropout is the same function."""
    training, dropout = module.training, module.dropout
    if not training and torch.is_grad_enabled():
        module.training, module.dropout = True, 0.0
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        module.training, module.dropout = training, dropout


@functools.lru_cache(maxsize=None)
def has_float64(device: torch.device) -> bool:
    """MPS has none, and neither have some of Intel's GPUs."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError) as error:
        return "memory" in str(error)
    return True
