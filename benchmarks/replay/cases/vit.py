"""vit-pytorch's ViT with each way of pooling, and its SimpleViT."""

import importlib.util
import inspect
from typing import Any

import torch


def _class(name: str, *modules: str) -> Any:
    for module in modules:
        if importlib.util.find_spec(f"vit_pytorch.{module}"):
            return getattr(importlib.import_module(f"vit_pytorch.{module}"), name)
    raise NotImplementedError(f"there is no {name}")


def _case(kind: Any, **options: Any) -> dict[str, Any]:
    known = inspect.signature(kind).parameters
    if missing := options.keys() - known.keys():
        raise NotImplementedError(f"there is no {min(missing)} option")
    if "dim_head" in known:
        options["dim_head"] = 8  # dim / heads, as it was before it could be chosen
    model = kind(
        image_size=20, patch_size=4, num_classes=10, dim=32, depth=2, heads=4, mlp_dim=64, **options
    )
    return {"model": model.eval(), "inputs": (torch.randn(2, 3, 20, 20, requires_grad=True),)}


def class_token() -> dict[str, Any]:
    return _case(_class("ViT", "vit", "vit_pytorch"))


def mean_pool() -> dict[str, Any]:
    return _case(_class("ViT", "vit", "vit_pytorch"), pool="mean")


def simple() -> dict[str, Any]:
    return _case(_class("SimpleViT", "simple_vit"))
