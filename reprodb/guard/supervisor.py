"""The parent's thread that answers the system calls which the kernel holds for a script.

It must be an ancestor's, since Linux may let no other process read the script's memory.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import errno
import json
import os
import select
import socket
import struct
import threading
from typing import Sequence

from reprodb.guard import seccomp
from reprodb.guard.held_connections import Connections
from reprodb.guard.held_writes import Writes
from reprodb.guard.hosts import Hosts
from reprodb.guard.scratch import Scratch
from reprodb.guard.seccomp import Caller

_MESSAGE = 2**16  # bytes
_ADOPT_ORPHANS = 36  # so that a program in the background stays a descendant
_PATIENCE = 3  # seconds, for a large file that is being copied


def attach(scratch: Scratch, allowed_hosts: Sequence[str]) -> bool:
    """Put this thread, and all that it starts, under the parent's supervisor if that can be."""
    if not seccomp.is_offered():
        return False
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        if line.connect_ex(scratch.socket):
            return False
        sample = ctypes.create_string_buffer(b"readable")
        line.send(json.dumps([ctypes.addressof(sample), list(allowed_hosts)]).encode())
        if line.recv(_MESSAGE) != sample.value or (listener := seccomp.hold_calls()) is None:
            return False
        line.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener]))])
        os.close(listener)
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return True


class Supervisor:
    """One for all the ranks of a worker. It does nothing until one of them attaches."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._writes, self._connections = Writes(scratch), Connections(scratch)
        self._door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.suppress(OSError):  # some file systems hold no sockets
            self._door.bind(scratch.socket)
            self._door.listen()
        self._stop, self._stopped = socket.socketpair()
        self._listeners: dict[int, seccomp.Listener] = {}
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.close()
        self._thread.join(_PATIENCE)
        self._writes.remove_shared_memory()

    def _serve(self) -> None:
        waiting = select.poll()
        for each in (self._door, self._stopped):
            waiting.register(each, select.POLLIN)
        try:
            while True:
                for descriptor, events in waiting.poll():
                    if descriptor == self._stopped.fileno():
                        return
                    if not events & select.POLLIN:  # its processes have ended
                        waiting.unregister(descriptor)
                    elif descriptor in self._listeners:
                        self._answer(self._listeners[descriptor])
                    elif listener := self._admit():
                        self._listeners[listener.fileno()] = listener
                        waiting.register(listener, select.POLLIN)
        finally:
            self._door.close()
            self._stopped.close()
            for listener in self._listeners.values():
                listener.close()

    def _admit(self) -> seccomp.Listener | None:
        with contextlib.suppress(OSError, ValueError), self._door.accept()[0] as line:
            credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            caller = Caller(struct.unpack("3i", credentials)[0])
            sample, allowed = json.loads(line.recv(_MESSAGE))
            line.send(os.fsencode(caller.text(sample)))
            self._connections.admit(caller, Hosts(allowed))
            for _, _, descriptor in line.recvmsg(1, socket.CMSG_SPACE(4))[1]:
                return seccomp.Listener(struct.unpack("i", descriptor)[0])
        return None

    def _answer(self, listener: seccomp.Listener) -> None:
        with contextlib.suppress(OSError):  # the caller may be killed at any moment
            call, error = listener.receive(), 0
            judge = self._connections if call.name in Connections.CALLS else self._writes
            try:
                judge.prepare(call)
            except OSError as refusal:
                error = refusal.errno or errno.EACCES
            listener.answer(call, error)
