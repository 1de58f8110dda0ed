"""A private layer over the file system: a script sees its own writes, and the disk never does.

The layer is all on disk, so ranks and a DataLoader's processes see the same one. The methods that
take paths must be called `raw`, where Python's file functions are not redirected.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import threading
from pathlib import Path
from typing import Any, Iterator, Sequence

_MARK = ".reprodb-removed"


class _Thread(threading.local):
    raw = False


def _failure(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    def __init__(self, scratch: str, free: Sequence[str]) -> None:
        """Paths in the `free` folders are used as they are."""
        self._layer, self._kept = os.path.join(scratch, "layer"), os.path.join(scratch, "kept")
        self._files, self._removed = (os.path.join(self._layer, n) for n in ("files", "removed"))
        self._free = tuple(os.path.join(folder, "") for folder in free)
        self._access = os.access
        self.thread = _Thread()

    @contextlib.contextmanager
    def raw(self) -> Iterator[None]:
        before, self.thread.raw = self.thread.raw, True
        try:
            yield
        finally:
            self.thread.raw = before

    @property
    def is_empty(self) -> bool:
        return not self._access(self._layer, os.F_OK)

    def clear(self) -> None:
        with self.raw():
            shutil.rmtree(self._layer, ignore_errors=True)

    def keep(self) -> None:
        """Copy the layer as it stands, for `bring_back`."""
        with self.raw():
            shutil.rmtree(self._kept, ignore_errors=True)
            shutil.copytree(self._layer, self._kept, symlinks=True)

    def bring_back(self) -> None:
        with self.raw():
            shutil.move(self._kept, self._layer)

    def is_free(self, path: str) -> bool:
        """For a path without links. Shared memory can hold a user's files like any folder."""
        free = os.path.join(path, "").startswith(self._free) and not path.startswith("/dev/shm/")
        return free or path == os.path.abspath(os.devnull)

    def _own(self, path: str, tree: str = "") -> str:
        return os.path.join(tree or self._files, os.path.splitdrive(path)[1].lstrip(os.sep))

    def _named(self, path: Any, follow: bool) -> str:
        """The one absolute name that the script knows a file by."""
        path = os.fsdecode(path)
        folder, name = os.path.split(path.rstrip(os.sep) or path)
        if not follow and name not in ("", ".", ".."):
            return os.path.join(self._named(folder or ".", True), name)
        path = self._outside(os.path.realpath(path))
        return path if self.is_free(path) else self._outside(os.path.realpath(self._own(path)))

    def _outside(self, path: str) -> str:
        inside = os.path.join(path, "").startswith(os.path.join(self._files, ""))
        return os.path.abspath(path[len(self._files) :] or os.sep) if inside else path

    def _on_disk(self, path: str) -> bool:
        if os.path.isdir(self._removed):
            for above in (path, *map(str, Path(path).parents)):
                if os.path.exists(os.path.join(self._own(above, self._removed), _MARK)):
                    return False
        return os.path.lexists(path)

    def _exists(self, path: str) -> bool:
        return os.path.lexists(self._own(path)) or self._on_disk(path)

    def _hide(self, path: str) -> None:
        if self._on_disk(path):
            os.makedirs(self._own(path, self._removed), exist_ok=True)
            Path(self._own(path, self._removed), _MARK).touch()

    def for_reading(self, path: Any, follow: bool = True) -> Any:
        if self.is_free(named := self._named(path, follow)):
            return path
        own = self._own(named)
        if self._on_disk(named) and (os.path.isdir(named) or not os.path.lexists(own)):
            return named
        return own if os.path.lexists(own) or os.path.lexists(named) else named

    def for_writing(self, path: Any, follow: bool = True, content: bool = True) -> Any:
        """A file that is on disk is copied first, with its `content` unless that will be lost."""
        if self.is_free(named := self._named(path, follow)):
            return path
        own = self._own(named)
        if not os.path.isdir(self.for_reading(os.path.dirname(named))):
            raise _failure(errno.ENOENT, path)
        os.makedirs(os.path.dirname(own), exist_ok=True)
        if self._on_disk(named) and not os.path.lexists(own):
            if os.path.islink(named):
                os.symlink(self.for_linking(named), own)
            elif os.path.isdir(named):
                os.makedirs(own, exist_ok=True)
            elif content and os.path.isfile(named):
                shutil.copyfile(named, own)
            else:
                Path(own).touch()
        return own

    def for_linking(self, path: Any) -> str:
        """A link in the layer leads into the layer, so that no write can follow it out."""
        return named if self.is_free(named := self._named(path, True)) else self._own(named)

    def merged(self, path: Any) -> dict[str, str] | None:
        """Where each entry of a folder is. None if the script has changed nothing in it."""
        named = self._named(path, True)
        own = self._own(named)
        if not (os.path.isdir(own) or os.path.isdir(self._own(named, self._removed))):
            return None
        if not os.path.isdir(self.for_reading(named)):
            raise _failure(errno.ENOTDIR if self._exists(named) else errno.ENOENT, path)
        below = os.listdir(named) if self._on_disk(named) else []
        found = {name: os.path.join(named, name) for name in below}
        found = {name: place for name, place in found.items() if self._on_disk(place)}
        above = os.listdir(own) if os.path.isdir(own) else []
        return {**found, **{name: os.path.join(own, name) for name in above}}

    def remove(self, path: Any, folder: bool) -> None:
        delete = os.rmdir if folder else os.unlink
        if self.is_free(named := self._named(path, False)):
            return delete(path)
        if not self._exists(named):
            raise _failure(errno.ENOENT, path)
        if folder and (os.listdir(named) if (now := self.merged(named)) is None else now):
            raise _failure(errno.ENOTEMPTY, path)
        delete(self.for_writing(named, follow=False, content=False))
        self._hide(named)

    def move(self, source: Any, target: Any) -> None:
        old, new = (self._named(path, False) for path in (source, target))
        if self.is_free(old) and self.is_free(new):  # caches rely on this being atomic
            return os.replace(source, target)
        if not self._exists(old):
            raise _failure(errno.ENOENT, source)
        if old == new:
            return
        if Path(old) in Path(new).parents:
            raise _failure(errno.EINVAL, source)
        if self._exists(new):
            self.remove(new, folder=_is_folder(self.for_reading(old, False)))
        shutil.move(self._whole(old), self.for_writing(new, follow=False))
        if not self.is_free(old):
            self._hide(old)

    def _whole(self, path: str) -> Any:
        """Copied into the layer with all that is in it."""
        own = self.for_writing(path, follow=False)
        for name in self.merged(path) or () if _is_folder(own) else ():
            self._whole(os.path.join(path, name))
        return own


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
