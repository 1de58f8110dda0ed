"""Home folders in text. They name a person, and differ between machines."""

from __future__ import annotations

import functools
import os
import re

_SLASH = r"[\\/]+"
_LETTER = r"""[^\\/\s'"$*,:;=()\[\]{}<>|]"""
_NAME = rf"(?!(?:Shared|Public|linuxbrew)\b)(?:{_LETTER}+|(?=\*))"
_END = r"(?![\w-])"
_USUAL = (
    rf"(?:/(?:var|usr|export|nfs|mnt))?/home\d*/{_NAME}",
    rf"(?:(?:/mnt)?/[a-z])?/Users/{_NAME}",
    rf"(?i:[a-z]:{_SLASH}Users){_SLASH}(?:{_LETTER}+(?: {_LETTER}+)+(?=[\\/])|{_NAME})",
    rf"/root{_END}",
)
# For commands only. What `_USUAL` matches is part of stored names, so it has to stay as it is.
_MOUNT = r"(?:/(?:mnt|nfs|net|gpfs|lustre))?(?:/\w[\w.-]*)?"
_NOT_SHARED = r"(?!/home\d*/(?:data|datasets?|models|checkpoints|shared?|public)(?![\w.-]))"
_IN_COMMANDS = tuple(_NOT_SHARED + form for form in (*_USUAL, rf"{_MOUNT}/home\d*/{_NAME}"))
# Not inside a relative path or a URL. A dot that follows a key joins the parts of a tensor's name.
_START = r"(?:(?<![\w~}*.])|(?<=^-\w)|(?<=[^./\\=\s,:]\.))(?:(?:\.\./)*\.\.)?"


def without_home(text: str) -> str:
    """With ~ for each home folder: this user's, and any in the usual place on any system."""
    if "/" not in text and "\\" not in text:
        return text
    return _pattern(os.path.expanduser("~"), _USUAL).sub("~", text)


def holds_home(text: str) -> bool:
    return without_home(text) != text


def argument_holds_home(word: str) -> bool:
    """A home on any mount counts, as in /data/home/jane. A shared /home/data does not."""
    return bool(_pattern(os.path.expanduser("~"), _IN_COMMANDS).search(word))


@functools.lru_cache(maxsize=8)
def _pattern(home: str, forms: tuple[str, ...]) -> re.Pattern[str]:
    """A home such as / or /tmp, as containers have, is no one's own."""
    own = []
    for path in (home, os.path.realpath(home)):
        parts = re.split(_SLASH, path.rstrip("\\/"))
        if len(parts) > 2 and os.path.isabs(home):
            own.append(_SLASH.join(map(re.escape, parts)) + _END)
    return re.compile(f"{_START}(?:{'|'.join([*forms, *own])})")
