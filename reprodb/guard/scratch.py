"""The temporary folder that all the processes of one script share, and their notes in it."""

from __future__ import annotations

import os
from typing import Literal

# "needed": large files that turned out to need a copy.
# "ports": those that the script listens on. The others were refused.
Topic = Literal["needed", "ports", "paths", "hosts"]

_DEVICES = ("/dev", "/proc")
SHARED_MEMORY = "/dev/shm"  # which can hold a user's files like any folder


def is_within(path: str, folder: str) -> bool:
    if os.name == "nt":
        path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Scratch:
    def __init__(self, short: str) -> None:
        """`short` may be a link to the folder, so that sockets in it have paths short enough."""
        self.short, self.folder = short, os.path.realpath(short)
        self.files = os.path.join(self.folder, "files")  # the copy of the file system
        # Compiled kernels, which the next command uses again.
        self.kernels = os.path.join(os.path.dirname(self.folder), "kernels")
        self.socket = os.path.join(short, "supervisor")
        self.writable = [self.folder, self.kernels, *_DEVICES]

    def is_writable(self, path: str) -> bool:
        """Whether no file of the user's can have this path, which must be absolute and normal."""
        if path.startswith("\\\\.\\"):  # a device or pipe on Windows
            return True
        if is_within(path, SHARED_MEMORY) and not is_within(path, self.folder):
            return is_within(path, self.kernels)
        return any(is_within(path, folder) for folder in (self.short, *self.writable))

    def note(self, topic: Topic, text: str) -> None:
        with open(os.path.join(self.folder, topic), "ab") as file:
            file.write(os.fsencode(text) + b"\0")

    def notes(self, topic: Topic) -> list[str]:
        """Each once, in the order in which they were first made."""
        try:
            with open(os.path.join(self.folder, topic), "rb") as file:
                return list(dict.fromkeys(os.fsdecode(file.read()).split("\0")[:-1]))
        except FileNotFoundError:
            return []

    def forget(self, topic: Topic) -> None:
        with open(os.path.join(self.folder, topic), "wb"):
            pass
