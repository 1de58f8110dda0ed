"""A folder's entries as the script would have seen them: in the real order, with no stand-ins."""

from __future__ import annotations

import os
from typing import Any, Iterator

from reprodb.guard import stand_ins
from reprodb.guard.throwaway import Copy


class _Entry:
    """As os.DirEntry, for a file that lies elsewhere than its path says."""

    def __init__(self, folder: Any, entry: os.DirEntry[str], is_itself: bool) -> None:
        self.name: Any = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)
        self._entry = entry if is_itself else None

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return False if self._entry else os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._entry:
            return self._entry.is_dir()
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self._entry:
            return self._entry.is_file()
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *exception: object) -> None:
        pass

    __exit__ = close


def _in_order(copy: Copy, place: str) -> list[os.DirEntry[str]]:
    """A script that does not sort its data files must get them in the order that it always does."""
    found = list(os.scandir(place))
    listed = copy.listed(os.path.normpath(place)) if copy.holds(place) else None
    if listed:
        order = {name: index for index, name in enumerate(listed)}
        found.sort(key=lambda entry: order.get(entry.name, len(order)))
    return found


def names(copy: Copy, folder: Any, place: str) -> list[Any]:
    spelled = os.fsencode if isinstance(os.fspath(folder), bytes) else str
    return [spelled(entry.name) for entry in _in_order(copy, place)]


def entries(copy: Copy, folder: Any, place: str) -> _Entries:
    may_stand_in = copy.holds(place) and not copy.has_links

    def is_itself(entry: os.DirEntry[str]) -> bool:
        return not (entry.is_symlink() or (may_stand_in and stand_ins.original_of(entry.path)))

    folder = os.fspath(folder)
    return _Entries([_Entry(folder, entry, is_itself(entry)) for entry in _in_order(copy, place)])
