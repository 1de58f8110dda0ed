"""The SQLite file behind the index. It holds nothing that cannot be worked out again."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

_TABLE = """CREATE TABLE IF NOT EXISTS items (
    scope TEXT, key TEXT, value BLOB, checksum INTEGER, PRIMARY KEY (scope, key)
)"""


def _checksum(scope: str, key: str, value: bytes) -> int:
    """SQLite notices a broken page, but not a flipped byte inside a value."""
    return zlib.crc32(value, zlib.crc32(f"{scope}/{key}".encode()))


class Cache:
    """JSON values by scope and key. No fault of the file reaches the caller: it forgets instead.

    A damaged file is replaced. One that is locked or cannot be written gives way to memory.
    """

    def __init__(self, path: Path) -> None:
        self._path: Path | None = path
        self._replaced = False
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            if self._path is not None:
                folder = self._path.parent
                if folder.is_symlink() or self._path.is_symlink():  # a checkout can hold links
                    raise OSError("the index would be written elsewhere")
                folder.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError), open(folder / ".gitignore", "x") as file:
                    file.write("*\n")
            self._connection = sqlite3.connect(self._path or ":memory:", timeout=5)
            self._connection.execute("PRAGMA synchronous = OFF")
            self._connection.execute(_TABLE)
        return self._connection

    def _execute(self, statement: str, rows: Sequence[Sequence[object]]) -> list[Any]:
        while True:
            try:
                with self._connect() as connection:
                    if statement.startswith("SELECT"):
                        return connection.execute(statement, rows[0]).fetchall()
                    return connection.executemany(statement, rows).fetchall()
            except (sqlite3.Error, OSError, UnicodeDecodeError, MemoryError) as error:
                if self._path is None:
                    raise
                self._recover(self._path, error)

    def _recover(self, path: Path, error: Exception) -> None:
        self.close()
        if self._replaced or isinstance(error, OSError) or "locked" in str(error):
            self._path = None
            return
        self._replaced = True
        with contextlib.suppress(OSError):
            path.unlink()

    def _select(self, condition: str, scope: str, *more: str) -> dict[str, Any]:
        statement = f"SELECT key, value, checksum FROM items WHERE {condition}"
        return {
            key: json.loads(value)
            for key, value, checksum in self._execute(statement, [(scope, *more)])
            if isinstance(value, bytes) and checksum == _checksum(scope, key, value)
        }

    def get(self, scope: str, key: str) -> Any:
        return self._select("scope = ? AND key = ?", scope, key).get(key)

    def all(self, scope: str) -> dict[str, Any]:
        return self._select("scope = ?", scope)

    def put(self, scope: str, values: Mapping[str, Any]) -> None:
        encoded = ((key, json.dumps(value).encode()) for key, value in values.items())
        if rows := [(scope, key, value, _checksum(scope, key, value)) for key, value in encoded]:
            self._execute("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?)", rows)

    def drop(self, scope: str, keys: Iterable[str]) -> None:
        if rows := [(scope, key) for key in keys]:
            self._execute("DELETE FROM items WHERE scope = ? AND key = ?", rows)
