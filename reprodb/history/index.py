"""Entries for the manifests on disk, reading only those that the cache has not seen."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from reprodb.errors import StoreError
from reprodb.history.cache import Cache
from reprodb.history.entries import IndexEntry, summarise, when
from reprodb.store import manifest, removals


class Listing:
    """The JSON files of one case's folder, each with its size and time of modification."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scope = hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]
        self.stamps: dict[str, str] = {}
        for prefix in ("", "runs/"):
            try:
                with os.scandir(folder / prefix) as found:
                    for item in found:
                        if manifest.NAME.fullmatch(item.name):
                            self.stamps[prefix + item.name] = _stamp(item)
            except (FileNotFoundError, NotADirectoryError):
                continue
        empty = [name for name, stamp in self.stamps.items() if stamp.startswith("0 ")]
        for name in removals.tombstones(folder, empty):
            del self.stamps[name]


def _stamp(item: os.DirEntry[str]) -> str:
    try:
        status = item.stat()
    except OSError:
        return "unreadable"
    return f"{status.st_size} {status.st_mtime_ns}"


def read(cache: Cache, listing: Listing, problems: list[str]) -> list[IndexEntry]:
    """Oldest first, each id once. A manifest that cannot be read goes into `problems`."""
    rows, environments = f"records/{listing.scope}", f"environments/{listing.scope}"
    known, facts = cache.all(rows), cache.all(environments)
    fresh, found = {}, []
    for file, stamp in sorted(listing.stamps.items()):
        row = known.pop(file, None)
        entry = IndexEntry._make([*row[1:], {}]) if row and row[0] == stamp else None
        if entry is None or entry.environment not in facts:
            try:
                entry = summarise(manifest.read(listing.folder / file), file)
            except StoreError as error:
                problems.append(str(error))
                continue
            facts.setdefault(entry.environment, entry.facts)
            fresh[file] = [stamp, *entry[:-1]]
        if entry.kind != "retirement":
            found.append(entry._replace(facts=facts[entry.environment]))
    if fresh:
        cache.put(environments, facts)
        cache.put(rows, fresh)
    cache.drop(rows, known)
    return sorted({entry.id: entry for entry in found}.values(), key=when)
