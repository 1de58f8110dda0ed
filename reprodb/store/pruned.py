"""The runs that were pruned on this machine, so that `pull` does not bring them back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from reprodb.errors import StoreError
from reprodb.schema.records import digest
from reprodb.store import files

_MAX_BYTES = 2**26


def note(golden: Path, ids: Sequence[str]) -> None:
    with contextlib.suppress(StoreError):  # pruning must work on a full disk
        files.write(golden / ".cache" / f"pruned-{digest(ids)[:16]}", "\n".join(ids).encode())


def ids(golden: Path) -> set[str]:
    found: set[str] = set()
    for path in golden.glob(".cache/pruned-*"):
        with contextlib.suppress(StoreError):
            found.update(files.read(path, _MAX_BYTES).decode(errors="replace").split())
    return found
