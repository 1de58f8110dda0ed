"""What a watched native run leaves for later runs to follow."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Hashable


class Tape:
    """Entries are queued by key, so that a step which only one dtype takes shifts no others."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[Any]] = defaultdict(list)
        self._taken: Counter[Hashable] = Counter()
        self.missed = 0  # entries asked for since the last rewind that were not there

    def put(self, key: Hashable, entry: Any) -> Any:
        self._entries[key].append(entry)
        return entry

    def take(self, key: Hashable) -> Any:
        """The next entry, or None when this run has gone another way."""
        entries, index = self._entries.get(key, []), self._taken[key]
        self._taken[key] += 1
        self.missed += index >= len(entries)
        return entries[index] if index < len(entries) else None

    def rewind(self) -> None:
        self._taken.clear()
        self.missed = 0
