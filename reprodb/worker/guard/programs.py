"""Where the kernel cannot bind other programs, the project's own code may not start them."""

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


def refuse(is_own: Callable[[str], bool]) -> None:
    """A library may, as torch does its compiler. So may the project, to note its commit or GPU."""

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
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), command)

    sys.addaudithook(audit)
