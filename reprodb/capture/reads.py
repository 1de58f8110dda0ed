"""Which files a case reads while it is imported and built: its configuration and data."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Iterator

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_listeners: list[dict[str, bool] | None] = [None]  # only the last one hears


@contextlib.contextmanager
def noted(opened: dict[str, bool] | None) -> Iterator[None]:
    """Note each file that Python opens, and whether it was ever written. None notes nothing."""
    _listen()
    _listeners.append(opened)
    try:
        yield
    finally:
        _listeners.pop()


@functools.lru_cache(maxsize=None)
def _listen() -> None:
    sys.addaudithook(_hear)  # which cannot be taken back


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (opened := _listeners[-1]) is not None:
        file, _, flags = arguments
        with contextlib.suppress(TypeError, OSError):  # a descriptor has no name
            path = os.path.abspath(os.fsdecode(file))
            opened[path] = opened.get(path, False) or bool(flags & _WRITES)
