"""Reading and writing whole files, so that a failure is clear and loses nothing."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

from reprodb.errors import StoreError, Unreadable, Unwritable

_LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, why: str) -> StoreError:
    return lost(path, f"{path} is damaged: {why}.", why)


def lost(path: Path, message: str, why: str = "") -> StoreError:
    advice = (
        "Restore it from git with `reprodb verify --repair`, or replace it with "
        "`reprodb record --accept`."
    )
    error = StoreError(f"{message} {advice}", remedy="accept")
    error.why, error.lost = why, path
    return error


def read(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise damaged(path, "the file is missing")
        if path.stat().st_size > limit:
            raise damaged(path, f"it is over the limit of {limit:,} bytes")
        content = path.read_bytes()
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith(_LFS_POINTER):
        raise Unreadable(
            f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`, or set `lfs: true` "
            "on actions/checkout."
        )
    return content


def size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return None


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")


def write(path: Path, content: bytes) -> None:
    """The file appears whole or not at all, whoever else is writing."""
    temporary = temporary_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(temporary, path)
        except PermissionError:  # Windows cannot replace a file that another process is reading
            if not path.is_file() or path.read_bytes() != content:
                raise
    except OSError as error:
        raise Unwritable(
            f"Cannot write {path}: {error.strerror}. What was stored before is untouched; check "
            "the folder's permissions and free space."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
