"""What the supervisor does about a held system call. Raising an OSError refuses it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import socket
import struct
from typing import Literal, NamedTuple

from reprodb.guard import disk, hosts, seccomp
from reprodb.guard.scratch import SHARED_MEMORY, Scratch, is_within
from reprodb.guard.throwaway import Copy

_CURRENT_FOLDER, _NO_FOLLOW, _REMOVE_FOLDER = -100, 0x100, 0x200
_LONGEST_PATH = 4096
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


class Caller(NamedTuple):
    thread: int

    def read(self, address: int, size: int) -> bytes:
        """It ends early where the caller's memory does."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except OverflowError:
            raise OSError(errno.EFAULT, "") from None
        finally:
            os.close(memory)

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, _LONGEST_PATH).partition(b"\0")[0])

    def opened(self, descriptor: int) -> str:
        number = ctypes.c_int(descriptor).value
        entry = "cwd" if number == _CURRENT_FOLDER else f"fd/{number}"
        return os.readlink(f"/proc/{self.thread}/{entry}")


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
        if self._scratch.is_writable(real) or self._is_own_memory(real):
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

    def _is_own_memory(self, path: str) -> bool:
        if not is_within(path, SHARED_MEMORY):
            return False
        top = path[len(SHARED_MEMORY) + 1 :].partition("/")[0]
        if top in self._users_memory:
            return False
        if not os.path.lexists(entry := os.path.join(SHARED_MEMORY, top)):
            self._own_memory.add(entry)
        elif path == entry:  # it is likely about to be removed, and a long run makes millions
            self._own_memory = set(filter(os.path.lexists, self._own_memory))
        return True

    def remove_shared_memory(self) -> None:
        for entry in self._own_memory:
            with contextlib.suppress(OSError):
                disk.remove_tree(entry) if os.path.isdir(entry) else os.unlink(entry)


def _named(call: seccomp.Held, folder: int | None, position: int | None) -> str:
    """The absolute path that a call names, as this process would have to write it."""
    caller = Caller(call.thread)
    address = 0 if position is None else call.arguments[position]
    path = caller.text(address) if address else ""
    if os.path.isabs(path):
        return _OWN_PROCESS.sub(f"/proc/{call.thread}", path)
    start = caller.opened(_CURRENT_FOLDER if folder is None else call.arguments[folder])
    return os.path.join(start, path) if path else start


class Connections:
    """What compiled code sends cannot be read, so it may connect only to an allowed host."""

    CALLS = ("connect", "sendto", "listen")

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._allowed = scratch, hosts.Hosts([])
        self._announced: set[int] = set()  # threads
        self._own_sockets: set[str] = set()

    def admit(self, caller: Caller, allowed: hosts.Hosts) -> None:
        """A rank listens for the others before it is guarded."""
        self._allowed = allowed
        for descriptor in os.listdir(f"/proc/{caller.thread}/fd"):
            with contextlib.suppress(OSError):
                self._own_sockets.add(caller.opened(int(descriptor)))

    def prepare(self, call: seccomp.Held) -> None:
        caller, descriptor = Caller(call.thread), call.arguments[0] & seccomp.NO_SOCKET
        if descriptor == seccomp.NO_SOCKET:
            self._announced.add(call.thread)
        elif call.name == "listen":
            self._own_sockets.add(caller.opened(descriptor))
        elif call.name == "connect" and call.thread in self._announced:
            self._announced.remove(call.thread)
        elif where := _address(caller, call.arguments[1 if call.name == "connect" else 4]):
            self._require_allowed(call, *where)

    def _require_allowed(self, call: seccomp.Held, address: str, port: int) -> None:
        if self._allowed.allow([address], port):
            return
        own = f"/proc/{call.thread}/fd/{call.arguments[0] & seccomp.NO_SOCKET}"
        is_datagram = os.getxattr(own, "system.sockprotoname").startswith(b"UDP")
        if call.name == "connect" and is_datagram:
            # The resolver connects these to sort a name's addresses. That is not worth a warning.
            raise OSError(errno.ENETUNREACH, "")
        if call.name == "connect" and hosts.is_local(address):
            servers = {name for name, at in _servers().items() if at == port}
            if servers <= self._own_sockets:
                return
        self._scratch.note("hosts", hosts.spelled(address, port))
        raise OSError(errno.EACCES, "")


def _address(caller: Caller, at: int) -> tuple[str, int] | None:
    raw = caller.read(at, 28).ljust(28, b"\0") if at else bytes(28)
    (family,), (port,) = struct.unpack_from("H", raw), struct.unpack_from("!H", raw, 2)
    if family == socket.AF_INET:
        return socket.inet_ntop(family, raw[4:8]), port
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, raw[8:24]), port
    return None


def _servers() -> dict[str, int]:
    """The machine's listening sockets, named as /proc names an open one, with their ports."""
    found = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as rows:
            for row in map(str.split, list(rows)[1:]):
                if row[3] == "0A":
                    found[f"socket:[{row[9]}]"] = int(row[1].rpartition(":")[2], 16)
    return found
