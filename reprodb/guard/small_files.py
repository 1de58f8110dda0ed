"""Copying the small files of a folder before anything asks for them."""

from __future__ import annotations

import collections
import contextlib
import os
import stat
from typing import Container, Iterator

from reprodb.guard.throwaway import Copy, Limits

_NOT_WORTH_IT = (".git", "__pycache__", "golden")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def copy(into: Copy, top: str, limits: Limits, but: Container[str] = ()) -> list[str]:
    """The nearest first, within the limits. Returns the real names of what is left."""
    entries, total, left = limits.entries, limits.total_bytes, []
    folders, seen = collections.deque([into.for_writing(top)]), set()
    while folders:
        if (folder := folders.popleft()) in seen or not into.holds(folder):
            continue
        seen.add(folder)
        for path, found, status in _entries(into, folder):
            is_folder = stat.S_ISDIR(status.st_mode)
            if not into.holds(found):
                if found in but or _is_best_left(into, found, status):
                    continue
                count, size = (_count(found, entries), 0) if is_folder else (0, status.st_size)
                if count > entries or size > min(total, limits.file_bytes):
                    left.append(found)
                    continue
                entries, total = entries - count, total - size
                with contextlib.suppress(OSError):  # what cannot be read stays a stand-in
                    found = into.for_writing(path)
            if is_folder:
                folders.append(found)
    return left


def _entries(into: Copy, folder: str) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each one's path, and where that leads."""
    for name in sorted(os.listdir(folder)):
        try:
            found = into.for_reading(path := os.path.join(folder, name))
            status = os.stat(found)
        except OSError:
            continue
        yield path, found, status


def _is_best_left(into: Copy, original: str, status: os.stat_result) -> bool:
    name = os.path.basename(original)
    if stat.S_ISREG(status.st_mode):
        return into.has_links and name.endswith(".so")  # a temporary folder may forbid running it
    if not stat.S_ISDIR(status.st_mode) or into.scratch.is_writable(original):
        return True
    marks = (os.path.join(original, mark) for mark in _ENVIRONMENT_MARKS)
    return name in _NOT_WORTH_IT or any(map(os.path.exists, marks))


def _count(folder: str, enough: int) -> int:
    """Its entries. Counting stops past `enough`, since a data set may have millions."""
    count = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for count, _ in enumerate(entries, 1):
            if count > enough:
                break
    return count
