"""Runs a command as on a kernel that offers less: python kernels.py KERNEL COMMAND...

With "nothing", reprodb has what it has on macOS and Windows.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

LANDLOCK, SECCOMP = 444, {"x86_64": 317, "aarch64": 277}.get(platform.machine())
TAKEN_AWAY = {
    "everything": [],
    "only seccomp": [LANDLOCK],
    "only Landlock": [SECCOMP],
    "nothing": [LANDLOCK, SECCOMP],
}


def take_away(calls):
    rules = [struct.pack("HBBI", 0x20, 0, 0, 0)]  # load the call's number
    for number in calls:
        rules.append(struct.pack("HBBI", 0x15, 0, 1, number))  # unless it is this, skip a rule
        rules.append(struct.pack("HBBI", 0x06, 0, 0, 0x50000 | errno.ENOSYS))
    rules.append(struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000))  # allow
    memory = ctypes.create_string_buffer(b"".join(rules))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # no new privileges
    assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(memory)), 0, 0) == 0


if __name__ == "__main__":
    take_away(TAKEN_AWAY[sys.argv[1]])
    os.environ["PYTHON_KERNEL"] = sys.argv[1]  # so that its workers are not forked from another's
    os.execvp(sys.argv[2], sys.argv[2:])
