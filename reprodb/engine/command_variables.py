"""`$NAME` in a script's arguments: stored as it is, and read from the environment at each run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator

from reprodb.engine import credentials
from reprodb.errors import ReprodbError
from reprodb.schema.records import Script

_REFERENCE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_SHORTEST_HIDDEN = 8  # a value such as "1" or "cuda" is all over any message


def script_of(words: list[str], steps: int, folder: str) -> Script:
    """A command without variables is stored as it runs, so it equals that of an older golden."""
    script = Script(words, steps, folder, expands=True)
    return script if _names(script) else expanded(script)


def as_typed(script: Script) -> list[str]:
    """The words that `script_of` turns into this command."""
    if script.expands:
        return script.command
    first, *arguments = script.command
    return [first, *(re.sub(rf"(?={_REFERENCE.pattern})", "$", word) for word in arguments)]


def expanded(script: Script) -> Script:
    if not script.expands:
        return script
    first, *arguments = script.command
    words = [_REFERENCE.sub(_replacement, word) for word in arguments]
    return dataclasses.replace(script, command=[first, *words], expands=False)


def masked(word: str) -> str:
    """With ${} for each variable, which leaves what would be stored in the clear."""
    return _REFERENCE.sub(lambda found: "${}" if found.lastindex else "$", word)


def _names(script: Script) -> list[str]:
    words = script.command[1:] if script.expands else []
    found = (bare or braced for word in words for bare, braced in _REFERENCE.findall(word))
    return list(filter(None, found))


def _value(name: str) -> str | None:
    """Windows sets no HOME."""
    return os.environ.get(name, os.path.expanduser("~") if name == "HOME" else None)


def _replacement(found: re.Match[str]) -> str:
    name = found[1] or found[2]
    if not name:
        return "$"
    value = _value(name)
    if value is None:
        raise ReprodbError(
            f"The script's command uses the variable {name}, which is not set. Set it. If the "
            f"script should get {found[0]} as it stands, write ${found[0]} in --script."
        )
    return value


def hidden(text: str, script: Script | None) -> str:
    """With the name of each variable in place of its value, which may be a secret."""
    names = {}
    for name in _names(script) if script else ():
        value = _value(name) or ""
        if len(value) >= _SHORTEST_HIDDEN or credentials.is_secret(name, value):
            for form in (value, repr(value)[1:-1], *credentials.in_urls(value)):
                names[form] = f"${name}"
    if not names:
        return text
    longest_first = sorted(names, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda found: names[found[0]], text)


@contextlib.contextmanager
def hiding(script: Script | None) -> Iterator[None]:
    """An error may quote the script's arguments, and may end up in a pull request."""
    try:
        yield
    except ReprodbError as error:
        error.args, error.details = (hidden(str(error), script),), hidden(error.details, script)
        raise
