"""The lists of committed files that a case no longer needs.

Git takes a deleted file and a similar new one for a rename, which conflicts with what another
branch did to either. So a committed file is emptied instead. Empty is also the one content that
git merges with any text, where both branches added the file. The lists tell such a tombstone from
a file that a crash cut short.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from reprodb.errors import StoreError
from reprodb.schema.records import digest
from reprodb.store import files

NAME = re.compile(r"removed-[0-9a-f]{12}\.json")
_MAX_BYTES = 2**27


def _name(names: object) -> str:
    return f"removed-{digest(names)[:12]}.json"


def lists(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("removed-*.json") if NAME.fullmatch(path.name))


def damaged(path: Path, why: Exception) -> StoreError:
    """For a file that no new golden can replace."""
    error = StoreError(f"{path} is damaged: {why}. Restore it with `reprodb verify --repair`.")
    error.why, error.lost = str(why), path
    return error


def parse(path: Path, content: bytes) -> list[str]:
    try:
        names = json.loads(content)
        if not isinstance(names, list) or path.name != _name(names):
            raise ValueError("its content does not match the checksum in its name")
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    return list(map(str, names))


def read(path: Path) -> list[str]:
    return parse(path, files.read(path, _MAX_BYTES))


def named_by(paths: Iterable[Path]) -> set[str]:
    """A damaged list names nothing, so its tombstones count as damage until it is restored."""
    found: set[str] = set()
    for path in paths:
        with contextlib.suppress(StoreError):
            found.update(read(path))
    return found


def listed(folder: Path) -> set[str]:
    """Paths within a case's folder, with forward slashes."""
    return named_by(lists(folder))


def add(folder: Path, paths: Iterable[Path]) -> None:
    if names := sorted({path.relative_to(folder).as_posix() for path in paths} - listed(folder)):
        files.write(folder / _name(names), (json.dumps(names, indent=1) + "\n").encode())


def tombstones(folder: Path, empty: Collection[str]) -> set[str]:
    """Those of a case's empty files that were emptied on purpose.

    A listed manifest that is not empty has come back, as by `pull`, and counts again.
    """
    return listed(folder).intersection(empty) if empty else set()
