"""Walking the tuples, lists and mappings in which arguments and results travel."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Callable

import torch


def is_list(value: Any) -> bool:
    """As torch's functions take their tensors."""
    return type(value) in (tuple, list)


def is_builtin(value: Any) -> bool:
    """A container that loses nothing by being built again."""
    return type(value) in (tuple, list, dict) or hasattr(value, "_make")


def is_container(value: Any) -> bool:
    return isinstance(value, (tuple, list, Mapping))


def mapped(change: Callable[[Any], Any], value: Any, opens: Callable[[Any], bool] = is_list) -> Any:
    """New containers, with `change` applied to all in them that is not opened in turn."""
    if not opens(value):
        return change(value)
    if isinstance(value, Mapping):
        return {key: mapped(change, item, opens) for key, item in value.items()}
    return getattr(value, "_make", type(value))([mapped(change, item, opens) for item in value])


def mapped_call(change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return mapped(change, tuple(args)), {k: mapped(change, v) for k, v in (kwargs or {}).items()}


def tensors_in(value: Any, depth: int = 0) -> list[torch.Tensor]:
    """The first few, from containers alone: a cache object would repeat every earlier layer."""
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if depth > 3 or not is_container(value):
        return []
    items = list(value.values()) if isinstance(value, Mapping) else value
    return [tensor for item in items[:64] for tensor in tensors_in(item, depth + 1)]
