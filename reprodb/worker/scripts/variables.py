"""The models that a running script holds, and what to call them."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import nn


def models(
    called: Any, trained: Sequence[torch.Tensor], is_own: Callable[[str], bool]
) -> dict[str, Any]:
    """Each outermost module by its variable, and any `trained` tensor that none of them holds.

    If just one module is trained, its name is empty, so its tensors keep their own names.
    """
    ids = set(map(id, trained))
    named = list(_variables(is_own))
    own = [value for name, value in named if name and isinstance(value, nn.Module)]
    others = [m for m in (*(value for _, value in named), called) if isinstance(m, nn.Module)]
    candidates = {id(m): m for m in (*own, *(m for m in others if _holds(m, ids)))}
    inner = {id(part) for m in candidates.values() for part in m.modules() if part is not m}
    roots = [m for key, m in candidates.items() if key not in inner]
    learning = [module for module in roots if _holds(module, ids)]
    held = {id(parameter) for module in roots for parameter in module.parameters()}
    found: dict[str, Any] = {}
    for value in (*learning, *roots, *(t for t in trained if id(t) not in held)):
        if all(value is not other for other in found.values()):
            name = next((n for n, other in named if n and other is value), type(value).__name__)
            name = "" if len(learning) == 1 and value is learning[0] else name
            while name in found:
                name += "'"
            found[name] = value
    return found


def _holds(module: nn.Module, ids: set[int]) -> bool:
    return any(id(parameter) in ids for parameter in module.parameters())


def _variables(is_own: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """The modules and tensors on the stack, outermost first. A library's have no name."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames.insert(0, frame)
        frame = frame.f_back
    for frame in frames:
        own, scope = is_own(frame.f_code.co_filename), dict(frame.f_locals)
        if own and not issubclass(type(scope.get("self")), nn.Module):
            scope.update(getattr(scope.get("self"), "__dict__", {}))  # a trainer's attributes
        for name, value in scope.items():
            if issubclass(type(value), (nn.Module, torch.Tensor)):
                yield name * (own and name != "self"), value
