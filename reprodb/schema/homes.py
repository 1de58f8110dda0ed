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
# Not inside a relative path or a URL. A dot that follows a key joins the parts of a tensor's name.
_START = r"(?:(?<![\w~}*.])|(?<=^-\w)|(?<=[^./\\=\s,:]\.))(?:(?:\.\./)*\.\.)?"


def without_home(text: str) -> str:
    """With ~ for each home folder: this user's, and any in the usual place on any system."""
    if "/" not in text and "\\" not in text:
        return text
    return _pattern(os.path.expanduser("~")).sub("~", text)


def holds_home(text: str) -> bool:
    return without_home(text) != text


@functools.lru_cache(maxsize=8)
def _pattern(home: str) -> re.Pattern[str]:
    """A home such as / or /tmp, as containers have, is no one's own."""
    own = []
    for path in (home, os.path.realpath(home)):
        parts = re.split(_SLASH, path.rstrip("\\/"))
        if len(parts) > 2 and os.path.isabs(home):
            own.append(_SLASH.join(map(re.escape, parts)) + _END)
    return re.compile(f"{_START}(?:{'|'.join([*_USUAL, *own])})")
