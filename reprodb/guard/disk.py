"""The few file operations that the standard library lacks, or has only on some platforms."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import stat
import sys
from typing import Iterator

_HERE, _EXCHANGE = -100, 2  # AT_FDCWD, RENAME_EXCHANGE


def remove_tree(folder: str) -> None:
    """As far as it can be: Windows keeps the files that are open."""
    shutil.rmtree(folder, ignore_errors=True)
    for top, folders, files in os.walk(folder):
        for path in (os.path.join(top, name) for name in folders + files):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def replace_with_folder(folder: str, file: str) -> None:
    """On Linux in one step, so that no other process finds the name missing."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename and rename(_HERE, os.fsencode(folder), _HERE, os.fsencode(file), _EXCHANGE) == 0:
        os.unlink(folder)
    else:
        os.unlink(file)
        os.rename(folder, file)


def lock_until_closed(descriptor: int) -> bool:
    """False if another process holds the file's lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(descriptor, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Against other threads and processes alike."""
    with open(path, "ab") as file:
        if sys.platform == "win32":
            import msvcrt

            while True:
                with contextlib.suppress(OSError):  # it gives up after ten seconds
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
            try:
                yield
            finally:
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a fork may hold the descriptor too
