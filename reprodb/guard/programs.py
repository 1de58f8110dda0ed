"""The programs that a script starts are shown the copy too."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from types import FrameType
from typing import Any

from reprodb.guard import importing
from reprodb.guard.importing import Function
from reprodb.guard.paths import Paths, absolute, is_path, untranslated

_WORD = re.compile(r"""[^\s'"`;|&<>()=]+""")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_SYSTEM = ("bin", "sbin", "usr", "lib", "lib64", "etc", "sys", "dev", "proc", "Windows")


def install(paths: Paths) -> None:
    importing.replace("os", "system", functools.partial(_system, paths))
    importing.replace("subprocess", "Popen.__init__", functools.partial(_popen, paths))


def _system(paths: Paths, system: Function) -> Function:
    @functools.wraps(system)
    def started(command: Any) -> Any:
        return system(_line(paths, os.fsdecode(command)) if _is_own_call() else command)

    return started


def _popen(paths: Paths, start: Function) -> Function:
    @functools.wraps(start)
    def started(process: Any, args: Any, *more: Any, **options: Any) -> None:
        folder = options.get("cwd") or os.curdir
        if options.get("cwd"):
            options["cwd"] = paths.place(folder, "write")
        if _is_own_call():
            words = [args] if is_path(args) else args
            words = [_line(paths, os.fsdecode(word), folder) for word in words]
            args = words[0] if is_path(args) else words
        start(process, args, *more, **options)

    return started


def _is_own_call() -> bool:
    """A library's programs are left alone, as torch's compiler is: they name no user's file."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if "-packages" in file:
            return False
        if not file.startswith((_STANDARD_LIBRARY, "<frozen")):
            return True
        frame = frame.f_back
    return False


def _line(paths: Paths, line: str, folder: Any = os.curdir) -> str:
    """Each file or folder that it names is made ready, and absolute paths lead into the copy."""
    if _WORD.fullmatch(line) is None and os.path.exists(os.path.join(folder, line)):
        return _word(paths, line, folder)  # one name, with spaces in it
    return _WORD.sub(lambda word: _word(paths, word[0], folder), line)


def _word(paths: Paths, word: str, folder: Any) -> str:
    is_absolute = os.path.isabs(word) and (os.name != "nt" or bool(os.path.splitdrive(word)[0]))
    if is_absolute and not paths.copy.holds(word):
        if not _is_the_users(paths, word):
            return word
        word = paths.copy.inside(absolute(word)) + (os.sep if word[-1] == os.sep else "")
    path = absolute(os.path.join(os.fsdecode(folder), word))
    while not os.path.exists(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
        if os.sep not in word and "/" not in word:  # most words name no file
            return word
    with contextlib.suppress(OSError, ValueError):
        _make_ready(paths, path, is_named=os.path.exists(os.path.join(folder, word)))
    return word


def _is_the_users(paths: Paths, path: str) -> bool:
    """A word such as /pattern/ is no path, and a program or an environment must stay in place."""
    drive, rest = os.path.splitdrive(os.path.normpath(path))
    top = rest.split(os.sep)[1]
    if not top or top in _SYSTEM or not os.path.isdir(drive + os.sep + top):
        return False
    if paths.copy.scratch.is_writable(os.path.normpath(path)) or " " in paths.copy.files:
        return False
    is_program = os.path.basename(os.path.dirname(path)) == "bin" or path.lower().endswith(".exe")
    return not (is_program or path.startswith(sys.prefix + os.sep))


def _make_ready(paths: Paths, path: str, is_named: bool) -> None:
    """A program would take a link to a folder for a link, and cannot read a placeholder."""
    if os.path.isdir(path):
        place = absolute(paths.place(path, "write"))
        if is_named:
            with untranslated():
                paths.copy.copy_small_files(place)
    elif not paths.copy.has_links:
        paths.place(path, "write")
