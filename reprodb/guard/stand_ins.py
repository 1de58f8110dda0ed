"""What lies in the copy in place of a file or folder that has not been copied.

Under a supervisor it is a link, which any reader can follow: no write gets through it unseen.
Elsewhere a link would let compiled code write to the user's file, so it is a placeholder that only
names that file.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Iterator

_LINK = "/./"  # starts the target of our links, and of no one else's
_PLACEHOLDER = b"reprodb did not copy "
_PLACEHOLDER_TIME = 10**9  # spares reading every small file to see whether it is one
_NEVER_READ = _PLACEHOLDER_TIME - 10**6  # a file system notes a read only if the last is older
_LONGEST = 2**16


def make(original: str, place: str, as_link: bool) -> None:
    if as_link:
        os.symlink(_LINK + original.lstrip("/"), place)
        return
    with open(place, "wb") as file:
        file.write(_PLACEHOLDER + os.fsencode(original))
    os.utime(place, (_NEVER_READ, _PLACEHOLDER_TIME))


def original_of(place: str, status: os.stat_result | None = None) -> str | None:
    """None unless a stand-in lies there. `status` is its `lstat`, if that is at hand."""
    try:
        status = status or os.lstat(place)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(place)
            return "/" + target[len(_LINK) :] if target.startswith(_LINK) else None
        if _may_be_a_placeholder(status):
            with open(place, "rb") as file:
                content = file.read()
            if content.startswith(_PLACEHOLDER):
                os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))  # for `were_read`
                return os.fsdecode(content[len(_PLACEHOLDER) :])
    except OSError:
        pass
    return None


def _may_be_a_placeholder(status: os.stat_result) -> bool:
    is_marked = status.st_mtime == _PLACEHOLDER_TIME and status.st_size < _LONGEST
    return is_marked and stat.S_ISREG(status.st_mode)


def reads_can_be_seen(place: str) -> bool:
    """Tried on a new placeholder there. Under wine even a look at a file counts as reading it."""
    make("nothing", place, as_link=False)
    original_of(place)
    return os.lstat(place).st_atime == _NEVER_READ


def were_read(folder: str) -> Iterator[str]:
    """The real files whose placeholders something took for them, going by the time of access."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            status = os.lstat(entry.path)
            if stat.S_ISDIR(status.st_mode):
                yield from were_read(entry.path)
            elif _may_be_a_placeholder(status) and status.st_atime != _NEVER_READ:
                original = original_of(entry.path, status)
                if original and os.path.isfile(original):
                    yield original
