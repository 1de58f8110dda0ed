"""Linux's own ban on writing, which also binds compiled code and child processes."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from typing import Any, Sequence

from reprodb.errors import CaseError

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# Each version's further rights: to write, remove and make files; to move them; to truncate them.
_WRITING = (0b1_1111_1111_0010, 1 << 13, 1 << 14)


def _call(*arguments: Any) -> int:
    numbers = (ctypes.c_long(each) if type(each) is int else each for each in arguments)
    return int(ctypes.CDLL(None).syscall(*numbers))


def _version() -> int:
    return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0


def is_offered() -> bool:
    """Whether it can refuse every change to a file's name or content."""
    return _version() >= len(_WRITING)


def confine(folders: Sequence[str]) -> None:
    """Let this thread, and all that it starts, write only in `folders`, as far as Linux can."""
    if (version := _version()) < 2:  # 1 refuses many renames
        return
    rights = sum(_WRITING[:version])
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        opened = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if _call(_RESTRICT_SELF, ruleset, 0):
        raise CaseError("Linux offers Landlock, but refused to apply it. Run outside any sandbox.")
    os.close(ruleset)
