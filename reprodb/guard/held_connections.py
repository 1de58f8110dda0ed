"""What the supervisor does about a connection. Raising an OSError refuses it."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct

from reprodb.guard import hosts, seccomp
from reprodb.guard.scratch import Scratch
from reprodb.guard.seccomp import Caller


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
        else:
            pointer = call.arguments[1] if call.name == "connect" else call.arguments[4]
            if where := _address(caller, pointer):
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
