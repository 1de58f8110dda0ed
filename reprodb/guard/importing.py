"""Changing a library that may not have been imported yet."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, Callable

Function = Callable[..., Any]

_waiting: list[tuple[str, str, Callable[[Any], Any]]] = []


def replace(module: str, path: str, change: Callable[[Any], Any]) -> None:
    """Put `change` of an attribute in its place, now or as its module loads, if it has one."""
    if module in sys.modules:
        _apply(sys.modules[module], path, change)
    else:
        _waiting.append((module, path, change))
        _watch()


def _apply(owner: Any, path: str, change: Callable[[Any], Any]) -> None:
    *above, name = path.split(".")
    for part in above:
        owner = getattr(owner, part, None)
    if hasattr(owner, name):
        with contextlib.suppress(TypeError):  # a compiled class may be frozen
            setattr(owner, name, change(getattr(owner, name)))


@functools.lru_cache(maxsize=None)
def _watch() -> None:
    execute = importlib.machinery.SourceFileLoader.exec_module

    def exec_module(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        for name, path, change in _waiting:
            if name == loader.name:
                _apply(sys.modules.get(name, module), path, change)

    importlib.machinery.SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]
