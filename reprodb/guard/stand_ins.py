"""What lies in the copy in place of a file or folder that has not been copied.

Under a supervisor it is a link, which any reader can follow: no write gets through it unseen.
Elsewhere a link would let compiled code write to the user's file, so it is a placeholder that only
names that file.
"""

from __future__ import annotations

import os
import stat

_LINK = "/./"  # starts the target of our links, and of no one else's
_PLACEHOLDER = b"reprodb did not copy "
_PLACEHOLDER_TIME = 10**9  # spares reading every small file to see whether it is one


def make(original: str, place: str, as_link: bool) -> None:
    if as_link:
        os.symlink(_LINK + original.lstrip("/"), place)
        return
    with open(place, "wb") as file:
        file.write(_PLACEHOLDER + os.fsencode(original))
    os.utime(place, (_PLACEHOLDER_TIME, _PLACEHOLDER_TIME))


def original_of(place: str, status: os.stat_result | None = None) -> str | None:
    """None unless a stand-in lies there. `status` is its `lstat`, if that is at hand."""
    try:
        status = status or os.lstat(place)
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(place)
            return "/" + target[len(_LINK) :] if target.startswith(_LINK) else None
        if stat.S_ISREG(status.st_mode) and status.st_mtime == _PLACEHOLDER_TIME:
            with open(place, "rb") as file:
                if file.read(len(_PLACEHOLDER)) == _PLACEHOLDER:
                    return os.fsdecode(file.read())
    except OSError:
        pass
    return None
