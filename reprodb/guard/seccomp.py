"""Linux's means to hold a system call until another process has looked at it.

It binds compiled code and child processes too, needs no privilege, and works in containers.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import re
import struct
import sys
from typing import NamedTuple

from reprodb.guard.paths import WRITING_FLAGS

# Each call's number on x86-64 and on ARM64, which has only the newer forms.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None),
    "openat": (257, 56),
    "creat": (85, None),
    "truncate": (76, 45),
    "chdir": (80, 49),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "connect": (42, 203),
    "sendto": (44, 206),
    "listen": (50, 201),
}
# Newer ways to do the same, for which every caller has a fallback: io_uring_setup, openat2,
# fchmodat2, setxattrat, removexattrat and file_setattr.
_ABSENT = (425, 437, 452, 463, 466, 469)
# These are held only if an argument has one of some bits: to write, or to name an address.
_ONLY_IF = {"open": (1, WRITING_FLAGS), "openat": (2, WRITING_FLAGS), "sendto": (5, 0xFFFF)}


class _Machine(NamedTuple):
    column: int  # of _NUMBERS
    audit_arch: int
    seccomp: int


_MACHINES = {"x86_64": _Machine(0, 0xC000003E, 317), "aarch64": _Machine(1, 0xC00000B7, 277)}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _ONLY_FATAL_SIGNALS = 1, 8, 32
_NO_NEW_PRIVILEGES = 38
_RECEIVE, _ANSWER, _CARRY_ON = 0xC0502100, 0xC0182101, 1
_OLDEST_KERNEL = (5, 5)  # that can let a held call carry on
_LONGEST_PATH = 4096
CURRENT_FOLDER = -100  # in place of a descriptor
NO_SOCKET = 0xFFFFFFFF  # -1, as a held call shows it


class Held(NamedTuple):
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]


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
        entry = "cwd" if number == CURRENT_FOLDER else f"fd/{number}"
        return os.readlink(f"/proc/{self.thread}/{entry}")


def is_offered() -> bool:
    if sys.platform != "linux" or platform.machine() not in _MACHINES or sys.maxsize < 2**32:
        return False
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= _OLDEST_KERNEL


def _names() -> dict[int, str]:
    column = _MACHINES[platform.machine()].column
    numbers = ((row[column], name) for name, row in _NUMBERS.items())
    return {number: name for number, name in numbers if number is not None}


def _program() -> bytes:
    absent = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    hold, allow = (_RETURN, 0, 0, _HOLD), (_RETURN, 0, 0, _ALLOW)
    # A program for another machine, such as a 32-bit one, has other numbers. It does not run.
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _MACHINES[platform.machine()].audit_arch), absent]
    steps.append((_LOAD, 0, 0, 0))
    for number in _ABSENT:
        steps += [(_IF_EQUAL, 0, 1, number), absent]
    for number, name in _names().items():
        if name in _ONLY_IF:
            position, bits = _ONLY_IF[name]
            steps += [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, 16 + 8 * position)]
            steps += [(_IF_ANY_BIT, 0, 1, bits), hold, allow]
        else:
            steps += [(_IF_EQUAL, 0, 1, number), hold]
    return b"".join(struct.pack("HBBI", *step) for step in (*steps, allow))


def hold_calls() -> int | None:
    """Of this thread, and of all that it starts. Returns the descriptor that tells of them."""
    libc, program = ctypes.CDLL(None), _program()
    code = ctypes.create_string_buffer(program)
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    for flags in (_NEW_LISTENER | _ONLY_FATAL_SIGNALS, _NEW_LISTENER):  # the first from Linux 5.19
        numbers = _MACHINES[platform.machine()].seccomp, _SET_FILTER, flags
        if (listener := libc.syscall(*map(ctypes.c_long, numbers), described)) >= 0:
            return int(listener)
    return None


def announce_connection() -> None:
    """Tell the supervisor that Python will see what is sent on this thread's next connection."""
    ctypes.CDLL(None).connect(-1, None, 0)


class Listener:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._names = descriptor, _names()

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """From now on every call that would be held fails."""
        os.close(self._descriptor)

    def receive(self) -> Held:
        import fcntl

        told = bytearray(80)
        fcntl.ioctl(self._descriptor, _RECEIVE, told)
        identity, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", told)
        return Held(identity, thread, self._names[number], tuple(arguments))

    def answer(self, call: Held, error: int) -> None:
        """With no `error` the call carries on."""
        import fcntl

        reply = struct.pack("QqiI", call.id, 0, -error, 0 if error else _CARRY_ON)
        fcntl.ioctl(self._descriptor, _ANSWER, reply)
