"""A case for every name of the form model__precision__change, such as gpt__bfloat16__epsilon.

The change is a bug, a rewrite or "none".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.verdicts.bugs import BUGS
from benchmarks.verdicts.models import MODELS
from benchmarks.verdicts.rewrites import REWRITES


def _autocast(model: torch.nn.Module) -> None:
    plain = model.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            return plain(*args, **kwargs)

    model.forward = forward


def build(name: str, precision: str, change: str) -> dict[str, Any]:
    model, inputs = MODELS[name].build()
    if precision == "autocast":
        _autocast(model)
    else:
        dtype = getattr(torch, precision)
        model.to(dtype)
        for tensor in inputs.values() if isinstance(inputs, dict) else inputs:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
    if change in BUGS:
        BUGS[change](model, MODELS[name])
    elif change != "none":
        model = REWRITES[change](model)
    return {"model": model, "inputs": inputs}


def __getattr__(name: str) -> Callable[[], dict[str, Any]]:
    if name.startswith("_") or name.count("__") != 2:
        raise AttributeError(name)
    return lambda: build(*name.split("__"))
