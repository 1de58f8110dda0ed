"""Which files a case reads while it is imported and built: its configuration and data."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable, Iterator

_listeners: list[set[str] | None] = [None]  # only the last one hears
# Under guard, what is opened is a copy. The last one gives the user's file for a path and flags.
_finders: list[Callable[[str, int], str | None]] = [lambda path, flags: path]


def find_files_with(finder: Callable[[str, int], str | None]) -> None:
    _finders.append(finder)


@contextlib.contextmanager
def noted(opened: set[str] | None) -> Iterator[None]:
    """Note each file that Python opens. None notes nothing."""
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
        with contextlib.suppress(TypeError, OSError):  # a descriptor has no name
            if file := _finders[-1](os.path.abspath(os.fsdecode(arguments[0])), arguments[2]):
                opened.add(file)
