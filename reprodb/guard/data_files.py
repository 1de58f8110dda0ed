"""np.memmap and sqlite3 open a file for writing even to read it, which would copy all of it.

So a large file is opened where it is, in a way that cannot change it. If the script then does
write, that is noted, and the run starts again with a copy.
"""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import weakref
from typing import Any

from reprodb.guard import importing
from reprodb.guard.importing import Function
from reprodb.guard.paths import Paths, absolute, is_path, untranslated
from reprodb.guard.scratch import Scratch

_JOURNALS = ("-wal", "-shm", "-journal")
_READING = ("select", "with", "pragma", "begin", "commit", "end", "rollback", "explain", "--")
_mapped: set[str] = set()  # real files


def install(paths: Paths) -> None:
    importing.replace("numpy", "memmap.__new__", functools.partial(_mapping, paths))
    for method in ("__setitem__", "flush"):
        importing.replace("numpy", f"memmap.{method}", functools.partial(_noting_a_write, paths))
    for module in ("sqlite3.dbapi2", "sqlite3"):
        importing.replace(module, "connect", functools.partial(_connecting, paths))


def _read_in_place(paths: Paths, path: Any) -> str | None:
    """The real file, if it is large, not copied yet, and not known to be written to."""
    place, scratch = absolute(paths.place(path, "read")), paths.copy.scratch
    with untranslated():
        if scratch.is_writable(place) or not os.path.isfile(place):
            return None
        is_large = os.path.getsize(place) > paths.copy.limits.file_bytes
        return place if is_large and place not in scratch.notes("needed") else None


def _mapping(paths: Paths, new: Function) -> Function:
    def mapped(
        kind: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any
    ) -> Any:
        real = mode in ("r+", "readwrite") and is_path(filename) and _read_in_place(paths, filename)
        if real:
            try:
                array = new(kind, filename, dtype, "c", *args, **kwargs)  # copy on write
            except OSError:  # it is larger than the memory that Linux will promise
                array = new(kind, filename, dtype, "r", *args, **kwargs)
            except ValueError:  # it is to grow
                return new(kind, filename, dtype, mode, *args, **kwargs)
            array.mode = _Unwritten(real)
            _mapped.add(real)
            weakref.finalize(array, note_written_maps, paths.copy.scratch, array.base)
            return array
        return new(kind, filename, dtype, mode, *args, **kwargs)

    return mapped


class _Unwritten(str):
    """The mode "r+", with the real file. numpy hands a mode on to each view of an array."""

    file: str

    def __new__(cls, file: str) -> _Unwritten:
        mode = super().__new__(cls, "r+")
        mode.file = file
        return mode


def _noting_a_write(paths: Paths, write: Function) -> Function:
    def noting(array: Any, *args: Any) -> Any:
        if isinstance(array.mode, _Unwritten) and array.mode.file:
            paths.copy.scratch.note("needed", array.mode.file)
            array.mode.file = ""
        return write(array, *args)

    return noting


def note_written_maps(scratch: Scratch, still_open: object = None) -> None:
    """Linux knows of any write to a private map, as by `+=` or through a tensor."""
    if not _mapped or sys.platform != "linux":
        return
    file = ""
    with untranslated(), open("/proc/self/smaps", "rb") as lines:
        for words in (os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in lines):
            if not words[0].endswith(":"):  # the first line of a map, which ends with its file
                file = words[-1]
            elif words[0] == "Anonymous:" and words[1] != "0" and file in _mapped:
                scratch.note("needed", file)


def _connecting(paths: Paths, connect: Function) -> Function:
    if hasattr(connect, "__wrapped__"):  # sqlite3 takes it from sqlite3.dbapi2
        return connect

    @functools.wraps(connect)
    def connected(database: Any, *args: Any, **kwargs: Any) -> Any:
        file, options = _parsed(os.fsdecode(database), kwargs.get("uri", False))
        if file in ("", ":memory:") or "mode=memory" in options:
            return connect(database, *args, **kwargs)
        has_journal = any(os.path.exists(file + j) and os.path.getsize(file + j) for j in _JOURNALS)
        kwargs["uri"] = True
        # A write would fail, and ranks cannot start again after one of them has failed.
        on_ranks = os.environ.get("WORLD_SIZE", "1") != "1"
        if has_journal or on_ranks or not (real := _read_in_place(paths, file)):
            for journal in filter(os.path.exists, (file + j for j in _JOURNALS)):
                paths.place(journal, "write")
            return connect(_uri(paths.place(file, "write"), options), *args, **kwargs)
        connection = connect(_uri(real, "mode=ro&immutable=1"), *args, **kwargs)
        connection.set_trace_callback(functools.partial(_note_unless_reading, paths, real))
        return connection

    return connected


def _note_unless_reading(paths: Paths, file: str, statement: str) -> None:
    if not statement.lstrip().lower().startswith(_READING):
        paths.copy.scratch.note("needed", file)


def _parsed(database: str, is_uri: bool) -> tuple[str, str]:
    """The file and the options."""
    if not (is_uri and database.startswith("file:")):
        return database, ""
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    parts = urlsplit(database)
    return url2pathname(parts.path), parts.query


def _uri(file: str, options: str) -> str:
    return f"{pathlib.Path(absolute(file)).as_uri()}?{options}"
