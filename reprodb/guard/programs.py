"""The programs that a script starts are shown the copy too.

A command's words can only be guessed to be paths. What is missed is up to the kernel.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import sys
from types import FrameType
from typing import Any, Callable, Mapping

from reprodb.guard import importing, small_files
from reprodb.guard.importing import Function
from reprodb.guard.paths import Paths, absolute, is_path, untranslated
from reprodb.guard.throwaway import WHEN_NEEDED

_WORD = re.compile(r"""[^\s'"`;|&<>()=]+""")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
# Programs and their libraries must stay in place.
_SYSTEM = re.compile(r"/(bin|sbin|usr(?!/src)|lib|lib64|etc|sys|Windows)(/.*)?|.*\.exe")
# Programs that go through a folder and tell a link from a file, and those that read no file in it.
_WALKING = ("find", "tar", "zip", "cp", "rsync", "du", "grep", "tree")
_NOT_READING = ("mkdir", "rm", "rmdir", "mv", "ls", "cd", "touch", "echo", "git", "python")


def install(paths: Paths, variables: Callable[[str], Mapping[str, str]]) -> None:
    """Given its PYTHONPATH, `variables` gives those that put a new Python under guard."""
    importing.replace("os", "system", functools.partial(_system, paths))
    importing.replace("subprocess", "Popen.__init__", functools.partial(_popen, paths, variables))


def _system(paths: Paths, system: Function) -> Function:
    @functools.wraps(system)
    def started(command: Any) -> Any:
        if _is_own_call():
            command = _for_a_shell(paths, os.fsdecode(command), os.curdir)
        return system(command)

    return started


def _popen(
    paths: Paths, variables: Callable[[str], Mapping[str, str]], start: Function
) -> Function:
    @functools.wraps(start)
    def started(process: Any, args: Any, *more: Any, **options: Any) -> None:
        folder = os.fsdecode(options.get("cwd") or os.curdir)
        if options.get("cwd"):
            options["cwd"] = paths.place(folder, "write")
        own = os.environ if options.get("env") is None else options["env"]
        options["env"] = {**own, **variables(own.get("PYTHONPATH", ""))}
        if _is_own_call() and is_path(args):
            args = _for_a_shell(paths, os.fsdecode(args), folder)
        elif _is_own_call():
            args = _arguments(paths, list(map(os.fsdecode, args)), folder)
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


def _arguments(paths: Paths, words: list[str], folder: str) -> list[str]:
    found = []
    for before, word in zip(["", *words], words):
        if before in ("-c", "-lc") and " " in word:
            found.append(_for_a_shell(paths, word, folder))
        elif re.match(r"[-\w.]+=", word):
            option, _, value = word.partition("=")
            found.append(f"{option}={_in_the_copy(paths, value, folder, words[0])}")
        else:
            found.append(_in_the_copy(paths, word, folder, words[0]))
    return found


def _for_a_shell(paths: Paths, line: str, folder: str) -> str:
    def replaced(word: re.Match[str]) -> str:
        expanded = os.path.expandvars(os.path.expanduser(word[0]))
        before = line[: word.start()]
        program = _WORD.findall(re.split(r"[;|&(`\n]", before)[-1] + word[0])[0]
        found = _in_the_copy(paths, expanded, folder, program)
        if found == expanded:
            return word[0]
        is_quoted = before.count('"') % 2 or before.count("'") % 2
        if is_quoted or " " not in paths.copy.files:
            return found
        return found.replace(paths.copy.files, f'"{paths.copy.files}"', 1)

    return _WORD.sub(replaced, line)


def _in_the_copy(paths: Paths, word: str, folder: str, program: str) -> str:
    """If it names a file or folder, that is made ready. An absolute path leads into the copy."""
    is_absolute = os.path.isabs(word) and (os.name != "nt" or bool(os.path.splitdrive(word)[0]))
    if is_absolute and not paths.copy.holds(word):
        if not _is_the_users(paths, os.path.normpath(word)):
            return word
        ending = os.sep if word.endswith(os.sep) else ""
        word = paths.copy.inside(absolute(word)) + ending
    with contextlib.suppress(OSError, ValueError):
        _make_ready(paths, word, folder, re.split(r"[\d.]", os.path.basename(program))[0])
    return word


def _is_the_users(paths: Paths, path: str) -> bool:
    """A word such as /pattern/ is no path."""
    drive, rest = os.path.splitdrive(path)
    top = rest.split(os.sep)[1]
    if not top or not os.path.isdir(drive + os.sep + top) or paths.copy.scratch.is_writable(path):
        return False
    is_in_environment = sys.prefix != sys.base_prefix and path.startswith(sys.prefix + os.sep)
    is_program = os.path.basename(os.path.dirname(path)) == "bin" and os.access(path, os.X_OK)
    return not (is_in_environment or is_program or _SYSTEM.fullmatch(rest.replace(os.sep, "/")))


def _make_ready(paths: Paths, word: str, folder: str, program: str) -> None:
    """A program would take a link for a link, and cannot read a placeholder."""
    path = absolute(os.path.join(folder, word))
    would_be_misled = not paths.copy.has_links and program not in _NOT_READING
    needs_copies = would_be_misled or program in _WALKING
    limits = WHEN_NEEDED if needs_copies else paths.copy.limits
    for each in glob.glob(os.path.join(glob.escape(folder), word)) if word else ():
        if os.path.isdir(each):
            place = absolute(paths.place(each, "write"))
            with untranslated():
                small_files.copy(paths.copy, place, limits)
        else:
            paths.place(each, "write" if needs_copies else "write name")
    if os.sep in word or "/" in word:  # it may be about to be made
        paths.place(path, "write name")
