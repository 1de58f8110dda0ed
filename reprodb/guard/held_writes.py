"""What the supervisor does about a write. Raising an OSError refuses it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from typing import Literal, NamedTuple

from reprodb.guard import seccomp
from reprodb.guard.scratch import SHARED_MEMORY, Scratch, is_within
from reprodb.guard.seccomp import Caller
from reprodb.guard.throwaway import Copy

_NO_FOLLOW, _REMOVE_FOLDER = 0x100, 0x200
_STREAMS = ("/dev/stdin", "/dev/stdout", "/dev/stderr")
_OWN_PROCESS = re.compile(r"^/(proc/self|proc/thread-self|dev(?=/fd/))(?=/)")

# "content" follows a link. The others act on the last name itself.
_Effect = Literal["content", "name", "new name", "rename"]


class _Path(NamedTuple):
    """The positions of a call's arguments."""

    folder: int | None  # the descriptor that a relative path starts from
    path: int | None
    effect: _Effect


def _calls(names: str, *paths: _Path) -> dict[str, tuple[_Path, ...]]:
    return dict.fromkeys(names.split(), paths)


_PATHS = {
    **_calls("open creat truncate chdir chmod chown", _Path(None, 0, "content")),
    **_calls("utime utimes setxattr removexattr", _Path(None, 0, "content")),
    **_calls("openat fchmodat fchownat futimesat utimensat", _Path(0, 1, "content")),
    **_calls("fchmod fchown fsetxattr fremovexattr", _Path(0, None, "content")),
    **_calls("rmdir lchown lsetxattr lremovexattr", _Path(None, 0, "name")),
    **_calls("mkdir mknod", _Path(None, 0, "new name")),
    **_calls("mkdirat mknodat", _Path(0, 1, "new name")),
    **_calls("unlink", _Path(None, 0, "rename")),
    **_calls("unlinkat", _Path(0, 1, "rename")),
    **_calls("rename", _Path(None, 0, "rename"), _Path(None, 1, "name")),
    **_calls("renameat renameat2", _Path(0, 1, "rename"), _Path(2, 3, "name")),
    **_calls("link", _Path(None, 0, "content"), _Path(None, 1, "new name")),
    **_calls("linkat", _Path(0, 1, "content"), _Path(2, 3, "new name")),
    **_calls("symlink", _Path(None, 1, "new name")),
    **_calls("symlinkat", _Path(1, 2, "new name")),
}
# The position of a call's flags, and those that make it act on the name.
_ON_THE_NAME_IF = {
    "open": (1, os.O_EXCL),
    "openat": (2, os.O_EXCL),
    "fchownat": (4, _NO_FOLLOW),
    "utimensat": (3, _NO_FOLLOW),
    "unlinkat": (2, _REMOVE_FOLDER),
}


class Writes:
    """Copies what a call is about to change. One that would still reach a real file is refused."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._copy = scratch, Copy(scratch, has_links=True)
        # Libraries pass data between processes there. What it held before may be the user's.
        self._users_memory = set(os.listdir(SHARED_MEMORY) if os.path.isdir(SHARED_MEMORY) else ())
        self._own_memory: set[str] = set()

    def prepare(self, call: seccomp.Held) -> None:
        for folder, position, effect in _PATHS[call.name]:
            path = _named(call, folder, position)
            if not os.path.isabs(path) or path in _STREAMS:  # such as a pipe
                continue
            flags, on_the_name = _ON_THE_NAME_IF.get(call.name, (0, 0))
            if call.arguments[flags] & on_the_name:
                effect = "name"
            if self._copy.holds(path):
                self._make_copy(call, path, effect)
            if call.name != "chdir":
                self._require_writable(path, effect)

    def _make_copy(self, call: seccomp.Held, path: str, effect: _Effect) -> None:
        if path.endswith(("/.", "/")):  # which the kernel follows
            effect = "content"
        if effect == "rename":
            self._copy.for_renaming(path)
            return
        flags = {"open": call.arguments[1], "openat": call.arguments[2], "creat": os.O_TRUNC}
        is_emptied = flags.get(call.name, 0) & os.O_TRUNC
        self._copy.for_writing(path, follow=effect == "content", content=not is_emptied)

    def _require_writable(self, path: str, effect: _Effect) -> None:
        folder, name = os.path.split(path.rstrip("/"))
        if effect == "content" or name in (os.curdir, os.pardir):
            real = os.path.realpath(path)
        else:
            real = os.path.join(os.path.realpath(folder or "/"), name)
        if self._scratch.is_writable(real) or self._is_own_memory(real, effect):
            return
        exists = os.path.lexists(real)
        if effect == "new name" and exists:
            raise OSError(errno.EEXIST, "")
        if effect == "rename" and not exists:
            raise OSError(errno.ENOENT, "")
        if effect == "content" and exists and not (os.path.isfile(real) or os.path.isdir(real)):
            return  # a pipe or a device
        if real.endswith(" (deleted)") and not exists:
            return
        self._scratch.note("paths", real)
        raise OSError(errno.EACCES, "")

    def _is_own_memory(self, path: str, effect: _Effect) -> bool:
        if not is_within(path, SHARED_MEMORY):
            return False
        top = path[len(SHARED_MEMORY) + 1 :].partition("/")[0]
        if top in self._users_memory:
            return False
        entry = os.path.join(SHARED_MEMORY, top)
        if path == entry and effect == "rename":
            self._own_memory.discard(entry)
        elif path == entry and not os.path.lexists(entry):
            self._own_memory.add(entry)
        return True

    def remove_shared_memory(self) -> None:
        for entry in self._own_memory:
            with contextlib.suppress(OSError):
                os.unlink(entry)


def _named(call: seccomp.Held, folder: int | None, position: int | None) -> str:
    """The absolute path that a call names, as this process would have to write it."""
    caller = Caller(call.thread)
    address = 0 if position is None else call.arguments[position]
    path = caller.text(address) if address else ""
    if os.path.isabs(path):
        return _OWN_PROCESS.sub(f"/proc/{call.thread}", path)
    start = caller.opened(seccomp.CURRENT_FOLDER if folder is None else call.arguments[folder])
    return os.path.join(start, path) if path else start
