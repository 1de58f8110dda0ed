"""The programs that a script starts. Where the kernel cannot bind them, they are refused."""

from __future__ import annotations

import errno
import os
import re
import sys
from types import FrameType
from typing import Any, Callable

_COMMAND_AT = {"os.system": 0, "subprocess.Popen": 1}
_LOOKS = re.compile(r"(\S*sh -c )?(nvidia-smi|git (rev-parse|describe|log|status|diff))[^;&|<>`$]*")
_STANDARD = os.path.dirname(os.__file__)


def watch(is_own: Callable[[str], bool], refuse: bool) -> list[str]:
    """The commands of the project's own code, as they come, but for a look at its commit or GPU.

    A library's are left alone, as torch's compiler is.
    """
    started: list[str] = []

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _COMMAND_AT:
            return
        given = arguments[_COMMAND_AT[event]]
        words = [given] if isinstance(given, (str, bytes, os.PathLike)) else given
        command = " ".join(map(os.fsdecode, words))
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename == os.path.join(_STANDARD, "subprocess.py"):
            frame = frame.f_back
        if frame and is_own(frame.f_code.co_filename) and not _LOOKS.fullmatch(command):
            started.append(command)
            if refuse:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), command)

    sys.addaudithook(audit)
    return started
