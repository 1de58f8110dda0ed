"""The throwaway copy of the file system in which a script runs.

A folder of the copy has an entry for each entry of the real one: a copy, or a stand-in. A stand-in
is replaced by a copy just before something is written to it or below it. So renaming, removing and
listing are the operating system's own, and every process sees the same files.

Call its methods inside `paths.untranslated()`.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import uuid
from typing import NamedTuple

from reprodb.guard import disk, stand_ins
from reprodb.guard.scratch import Scratch, is_within

_MAX_LINKS = 40  # in one path, as on Linux


class Limits(NamedTuple):
    """How much of a folder is copied before anything asks for it."""

    entries: int
    file_bytes: int
    total_bytes: int


# Every run pays for its copy. Links serve any reader, so a few files are enough for `git` or `find`
# to see a project as it is. Compiled code cannot read through a placeholder, so more is worth it.
WITH_LINKS = Limits(entries=500, file_bytes=2**20, total_bytes=2**24)
WITH_PLACEHOLDERS = Limits(entries=5000, file_bytes=2**23, total_bytes=2**28)
WHEN_NEEDED = Limits(entries=200_000, file_bytes=2**32, total_bytes=2**32)


class Copy:
    def __init__(self, scratch: Scratch, has_links: bool) -> None:
        self.scratch, self.has_links = scratch, has_links
        self.files = scratch.files
        self.limits = WITH_LINKS if has_links else WITH_PLACEHOLDERS
        self._ledgers = os.path.join(scratch.folder, "listed")
        self._ledger_names: dict[str, str] = {}
        self._staging = os.path.join(scratch.folder, "staging")

    def holds(self, path: str) -> bool:
        return is_within(path, self.files)

    def inside(self, path: str) -> str:
        """The name in the copy of an absolute path. On Windows each drive is a folder there."""
        if self.holds(path):
            return path
        drive, rest = os.path.splitdrive(path[4:] if path.startswith("\\\\?\\") else path)
        folder = drive.upper().rstrip(":").replace("\\", "+")
        return os.path.join(self.files, folder, rest.lstrip(os.sep)).rstrip(os.sep)

    def outside(self, path: str) -> str:
        """The real name of a path in the copy. Any other path stays as it is."""
        if not self.holds(path):
            return path
        rest = path[len(self.files) + 1 :]
        if os.name != "nt":
            return os.sep + rest
        folder, _, rest = rest.partition(os.sep)
        drive = folder.replace("+", "\\") if folder.startswith("+") else folder + ":"
        return drive + os.sep + rest

    def for_reading(self, path: str, follow: bool = True) -> str:
        """Where the file is that the script knows by this absolute path."""
        above, packages, _ = path.partition("-packages" + os.sep)
        if packages and self._is_untouched(above + "-packages"):  # an import reads thousands there
            return path
        return self._find(path, follow, writing=False)

    def _is_untouched(self, folder: str) -> bool:
        """Of a real folder: whether nothing has been written below it."""
        if folder not in self._ledger_names:
            self._ledger_names[folder] = self._ledger(self.inside(os.path.realpath(folder)))
        return not (self.holds(folder) or os.access(self._ledger_names[folder], os.F_OK))

    def for_writing(self, path: str, follow: bool = True, content: bool = True) -> str:
        """As `for_reading`, with all that a write would reach copied first.

        The file's `content` is not needed if it is about to be emptied.
        """
        place = self._find(path, follow, writing=True)
        if (original := self._stood_for(place)) is None:
            return place
        if os.path.isdir(original) or (follow and os.path.isfile(original)):
            self._take(place, original, content)
        elif follow:  # a device, pipe or socket
            return original
        return place

    def for_renaming(self, path: str) -> str:
        """Or for removing. That needs no copy of the thing itself, whatever it is."""
        return self._find(path, follow=False, writing=True)

    def _stood_for(self, place: str) -> str | None:
        return stand_ins.original_of(place) if self.holds(place) else None

    def _find(self, path: str, follow: bool, writing: bool) -> str:
        """Resolves a path as the kernel would, one name at a time."""
        pending: list[str] = []
        places: list[str] = []
        target, links = path, 0
        while target or pending:
            if target:
                if os.path.isabs(target):
                    normal = os.path.normpath(target)
                    if not self.holds(normal) and self.scratch.is_writable(normal):
                        return os.path.join(target, *reversed(pending))
                    places, target = [self.files], self.inside(target)[len(self.files) :]
                pending += reversed([name for name in target.split(os.sep) if name])
                target = ""
                continue
            name = pending.pop()
            if name in (os.curdir, os.pardir):
                if not os.path.isdir(places[-1]):
                    return os.path.join(places[-1], name)
                if name == os.pardir and len(places) > 1:
                    places.pop()
                continue
            place, is_link = self._step(os.path.join(places[-1], name), writing, bool(pending))
            if is_link and (follow or pending):
                target, links = os.readlink(place), links + 1
                if links > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                places.append(place)
        return places[-1]

    def _step(self, place: str, writing: bool, on_the_way: bool) -> tuple[str, bool]:
        """Where one name of a path leads, and whether that is a link to follow."""
        try:
            status = os.lstat(place)
        except OSError:
            if not self._was_not_listed(place):
                return place, False
            if not writing:
                return self._step(self.outside(place), writing, on_the_way)
            self._add(place)
            return self._step(place, writing, on_the_way)
        original = stand_ins.original_of(place, status) if self.holds(place) else None
        if original is None:
            return place, stat.S_ISLNK(status.st_mode)
        if not writing:
            return original, False
        if on_the_way and os.path.isdir(original):
            self._take(place, original)
        return place, False

    def _ledger(self, folder: str) -> str:
        name = hashlib.sha256(os.fsencode(os.path.normcase(folder))).hexdigest()[:24]
        return os.path.join(self._ledgers, name)

    def listed(self, folder: str) -> list[str] | None:
        """The names that a folder of the copy began with, in the real folder's order."""
        try:
            with open(self._ledger(folder), "rb") as file:
                return os.fsdecode(file.read()).split("\0")[:-1]
        except FileNotFoundError:
            return None

    def _note_listed(self, folder: str, names: list[str]) -> None:
        with open(self._ledger(folder), "ab") as file:
            file.write(b"".join(os.fsencode(name) + b"\0" for name in names))

    def _was_not_listed(self, place: str) -> bool:
        """Of a missing name: it may be a drive, a mount on demand, or in an unreadable folder."""
        if not (self.holds(place) and os.path.lexists(self.outside(place))):
            return False
        folder, name = os.path.split(place)
        names = self.listed(folder)
        if names is None or not os.path.isdir(folder):
            return False
        return name.casefold() not in map(str.casefold, names)

    def _add(self, place: str) -> None:
        folder, name = os.path.split(place)
        with contextlib.suppress(FileExistsError):
            self._put(self.outside(place), place, os.path.islink(self.outside(place)))
        self._note_listed(folder, [name])

    def _put(self, original: str, place: str, is_link: bool) -> None:
        """A link of the user's leads into the copy, so that no write follows it out."""
        if not is_link:
            stand_ins.make(original, place, self.has_links)
        elif os.name == "nt":  # where making a link takes a privilege
            stand_ins.make(os.path.realpath(original), place, as_link=False)
        else:
            os.symlink(self.link_target(os.readlink(original)), place)

    def link_target(self, target: str) -> str:
        if os.path.isabs(target) and not self.scratch.is_writable(os.path.normpath(target)):
            return self.inside(target)
        return target

    def _take(self, place: str, original: str, content: bool = True) -> None:
        """Replace a stand-in by a copy. That of a folder holds stand-ins."""
        if not self.has_links:
            with disk.locked(os.path.join(self.scratch.folder, "lock")):
                if stand_ins.original_of(place):
                    self._replace(place, original, content)
            return
        if content or os.path.isdir(original):
            # The supervisor hears of this call and makes the copy, so that no two processes do.
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                os.mkdir(os.path.join(place, os.curdir))
        if stand_ins.original_of(place):
            self._replace(place, original, content)

    def _replace(self, place: str, original: str, content: bool = True) -> None:
        staged, above = os.path.join(self._staging, uuid.uuid4().hex), os.path.dirname(place)
        status, before = os.stat(original), os.stat(above)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(staged)
            self._fill(staged, original, place)
            os.utime(staged, ns=(status.st_atime_ns, status.st_mtime_ns))
            disk.replace_with_folder(staged, place)
        else:
            shutil.copyfile(original if content else os.devnull, staged)
            os.utime(staged, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(staged, stat.S_IMODE(status.st_mode))
            os.replace(staged, place)
        os.utime(above, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _fill(self, folder: str, original: str, place: str) -> None:
        """`folder` is to become the copy of `original` at `place`."""
        try:
            entries = list(os.scandir(original))
        except OSError:
            entries = []
        for entry in entries:
            if os.path.isdir(
                own := os.path.join(folder, entry.name)
            ):  # Windows could not remove it
                self._fill(own, entry.path, own)
            elif entry.name == "HEAD" and entry.is_file(follow_symlinks=False):
                shutil.copy2(entry.path, own)  # git takes no folder with a link there for its own
            else:
                self._put(entry.path, own, entry.is_symlink())
        self._note_listed(place, [entry.name for entry in entries])

    def start_afresh(self) -> None:
        """Drop all that the last run wrote."""
        for folder in (self.files, self._ledgers, self._staging):
            disk.remove_tree(folder)
            os.makedirs(folder, exist_ok=True)
        if os.name == "nt":
            self._note_listed(self.files, [])
            for drive in os.listdir(self.files):
                place = os.path.join(self.files, drive)
                self._fill(place, self.outside(place), place)
        else:
            self._fill(self.files, os.sep, self.files)
