"""A worker's temporary folder.

Its path is the same from one command to the next, where it can be. A script's copy lies in it, and
caches of compiled extensions and of data sets go by the paths of their sources.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from reprodb.errors import ReprodbError
from reprodb.guard import disk
from reprodb.guard.scratch import Scratch

# A socket's path may have 104 bytes on macOS, and a DataLoader adds about 45 to this.
_LONGEST = 50
_SHORT_FOLDER = "/tmp"
_claimed: dict[Path, object] = {}  # by this process's threads, which share its locks


@contextlib.contextmanager
def scratch() -> Iterator[Scratch]:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(_free_slot(stack.enter_context(_own_folder()))) / "run"
            disk.remove_tree(str(folder))  # of a command that was killed
            folder.mkdir(exist_ok=True)
            stack.callback(disk.remove_tree, str(folder))
            made = Scratch(stack.enter_context(_shortened(str(folder))))
            os.makedirs(made.kernels, exist_ok=True)
            for lock in Path(made.kernels).glob("torch_extensions_dir/*/lock"):
                lock.unlink()  # torch would wait for ever for a build that was killed
        except OSError as error:
            raise ReprodbError(
                f"Cannot use the temporary folder ({error}). Set TMPDIR to another."
            ) from None
        yield made


@contextlib.contextmanager
def _own_folder() -> Iterator[Path]:
    user = os.getuid() if hasattr(os, "getuid") else 0  # on Windows each has its own
    folder = Path(tempfile.gettempdir(), f"reprodb-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid == user:
        yield folder
    else:
        with tempfile.TemporaryDirectory(prefix="reprodb-", ignore_cleanup_errors=True) as other:
            yield Path(other)


@contextlib.contextmanager
def _free_slot(folder: Path) -> Iterator[Path]:
    for index in itertools.count():
        (slot := folder / str(index)).mkdir(exist_ok=True)
        claim = object()
        if _claimed.setdefault(slot, claim) is not claim:
            continue
        try:
            with open(slot / "lock", "ab") as file:
                if disk.lock_until_closed(file.fileno()):
                    yield slot
                    return
        finally:
            del _claimed[slot]


@contextlib.contextmanager
def _shortened(folder: str) -> Iterator[str]:
    if os.name == "nt" or len(folder) <= _LONGEST or not os.access(_SHORT_FOLDER, os.W_OK):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="reprodb-", dir=_SHORT_FOLDER) as holder:
        os.symlink(folder, link := os.path.join(holder, "run"))
        yield link
