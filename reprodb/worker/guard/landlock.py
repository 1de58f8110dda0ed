"""Linux's own ban on writing, which also binds compiled code and child processes."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from typing import Any, Sequence

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# Each version's further rights: to write, remove and make files; to move them; to truncate them.
_WRITING = (0b1_1111_1111_0010, 1 << 13, 1 << 14)


def confine(folders: Sequence[str]) -> bool:
    """Let this thread, and all that it starts, write only in `folders`. False if not wholly."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: Any) -> int:
        return int(libc.syscall(*(ctypes.c_long(a) if type(a) is int else a for a in arguments)))

    if (version := call(_CREATE_RULESET, None, 0, _ASK_VERSION)) < 2:  # 1 refuses many renames
        return False
    rights = sum(_WRITING[:version])
    if (ruleset := call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    for folder in filter(os.path.isdir, folders):
        opened = os.open(folder, os.O_PATH)
        call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    confined = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return confined and version >= len(_WRITING)
