"""Putting a process under guard. That cannot be undone, so afterwards it runs nothing else."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, Sequence, TypeVar

from reprodb.errors import CaseError
from reprodb.guard import (
    caches,
    data_files,
    disk,
    interpreter,
    landlock,
    repositories,
    small_files,
    stand_ins,
    supervisor,
    trackers,
)
from reprodb.guard.paths import WRITING_FLAGS, is_translating, untranslated
from reprodb.guard.scratch import Scratch, is_within
from reprodb.guard.throwaway import WHEN_NEEDED, Copy

T = TypeVar("T")


class Guard:
    def __init__(self, scratch: str, root: str, hosts: Sequence[str], is_first_rank: bool) -> None:
        """All ranks share `scratch`, and the parent removes it. The first rank tends the copy."""
        self.scratch, self._root, self._tends = Scratch(scratch), root, is_first_rank
        self._kept = os.path.join(self.scratch.folder, "kept")
        self._caches, self._runs = caches.of_downloads(), 0
        self._left: list[str] = []  # of the project, as stand-ins
        self._started, self._needed = 0, 0
        # The kernel binds a thread and those that it starts later. This one stays free.
        self._free = ThreadPoolExecutor(1)
        self._freely(lambda: None)
        landlock.confine(self.scratch.writable)
        self.copy = Copy(self.scratch, has_links=supervisor.attach(self.scratch, hosts))
        self._variables = {
            **trackers.VARIABLES,
            **caches.variables(self.copy),
            **interpreter.variables(self.copy, hosts, os.environ.get("PYTHONPATH", "")),
        }
        self._paths = interpreter.install(self.copy, hosts)
        self._paths.is_running = False

    def _freely(self, work: Callable[..., T], *args: Any) -> T:
        return self._free.submit(untranslated()(work), *args).result()

    @contextlib.contextmanager
    def run(self, folder: str, meet: Callable[[], Any], goes_on: bool = False) -> Iterator[None]:
        """In a fresh copy, unless it `goes_on` from what was kept. The ranks wait in `meet`."""
        if not goes_on:
            self._runs += 1
        self.step_out()
        meet()
        if self._tends:
            self._freely(self._bring_back if goes_on else self._start_afresh)
        meet()
        self._needed = len(self.scratch.notes("needed"))
        temporary = os.path.join(self.scratch.short, f"t{self._runs}")
        os.makedirs(temporary, exist_ok=True)
        self._started = os.stat(temporary).st_mtime_ns
        os.environ.update(self._variables, TMPDIR=temporary, TEMP=temporary, TMP=temporary)
        tempfile.tempdir = temporary
        self._paths.is_running = True
        try:
            os.chdir(folder)
            os.environ["PWD"] = os.getcwd()
            yield
        finally:
            self._paths.is_running = False
            self.step_out()
        if self._tends:
            self._freely(caches.add_downloads, self.copy, self._caches)

    def step_out(self) -> None:
        """A thread that the script left behind may still write by a relative path."""
        os.chdir(self.scratch.folder)

    def _start_afresh(self) -> None:
        try:
            self.copy.start_afresh()
            self._left = small_files.copy(self.copy, self._root, self.copy.limits)
            if not self.copy.has_links:
                repositories.copy(self.copy, self._root)
                for file in self.scratch.notes("needed"):
                    if os.path.isdir(place := self.copy.for_writing(file)):
                        small_files.copy(self.copy, place, WHEN_NEEDED)
            for folder in filter(self.copy.holds, self._variables.values()):
                self.copy.for_renaming(folder)
        except OSError as error:
            raise CaseError(
                f"The temporary folder cannot hold a copy of the project ({error}). Set TMPDIR to "
                "a larger disk."
            ) from None
        for topic in ("paths", "ports"):
            self.scratch.forget(topic)

    def real_path(self, path: str) -> str:
        with untranslated():
            return os.path.realpath(self.copy.outside(path))

    def real_file_read(self, path: str, flags: int) -> str | None:
        """The user's file that a script reads by opening this. None if it is of its own making."""
        if not is_translating() or flags & WRITING_FLAGS:
            return None
        if not self.copy.holds(path):
            return None if self.scratch.is_writable(path) else path
        with untranslated():
            real = self.copy.outside(path)
            return real if os.stat(path).st_mtime_ns == os.stat(real).st_mtime_ns else None

    def keep(self) -> None:
        """The files as they stand, for a run that `goes_on`."""
        self._freely(disk.remove_tree, self._kept)
        self._freely(lambda: shutil.copytree(self.copy.files, self._kept, symlinks=True))

    def _bring_back(self) -> None:
        disk.remove_tree(self.copy.files)
        shutil.copytree(self._kept, self.copy.files, symlinks=True, dirs_exist_ok=True)

    def needs_more_copied(self) -> bool:
        """Whether the last run wrote to a mapped file or a database that was not copied, or read a
        placeholder. The next run gets a copy.
        """
        data_files.note_written_maps(self.scratch)
        trial = os.path.join(self.scratch.folder, f"placeholder{os.getpid()}")
        if not self.copy.has_links and self._freely(stand_ins.reads_can_be_seen, trial):
            for file in self._freely(lambda: list(stand_ins.were_read(self.copy.files))):
                self.scratch.note("needed", file)
        return len(self.scratch.notes("needed")) > self._needed

    @property
    def unreadable(self) -> list[str]:
        """The project's files and folders that compiled code cannot read in the copy."""
        return [] if self.copy.has_links else self._left

    def copy_more(self, words: str, folder: str) -> bool:
        """After a failure in `folder` that a placeholder may have caused. False if none can have.

        `words` may name one beside the project, as "../data" does.
        """
        if self.copy.has_links:
            return False
        named = (os.path.join(folder, word) for word in re.findall(r"\.\.[/\\][\w./\\-]+", words))
        beside = set(filter(os.path.exists, map(os.path.realpath, named)))
        for path in (new := beside - set(self.scratch.notes("needed"))):
            self.scratch.note("needed", path)
        if self.unreadable and self.copy.limits != WHEN_NEEDED:
            self.copy.limits = WHEN_NEEDED
            return True
        return bool(new)

    def in_the_project(self, word: str) -> str:
        """An argument that names the project's files by their real path names the copy's."""
        option, path = re.findall(r"^([-\w.]+=)?(.*)", word, re.DOTALL)[0]
        return option + self.copy.inside(path) if is_within(path, self._root) else word

    def has_written(self) -> bool:
        """Whether the present or last run changed anything but a cache."""
        return self._freely(self._is_changed, self.copy.files)

    def _is_changed(self, place: str) -> bool:
        real, status = self.copy.outside(place), os.lstat(place)
        if stand_ins.original_of(place, status) or os.path.islink(place):
            return False
        if any(is_within(real, cache.folder) for cache in self._caches):
            return False
        leads_to_a_cache = any(is_within(cache.folder, real) for cache in self._caches)
        is_drive_list = place == self.copy.files
        if status.st_mtime_ns > self._started and not (leads_to_a_cache or is_drive_list):
            return True
        names = os.listdir(place) if os.path.isdir(place) else []
        return any(self._is_changed(os.path.join(place, name)) for name in names)
