"""What a watched native run leaves for later runs to follow."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Hashable

import torch

from reprodb.worker.containers import mapped
from reprodb.worker.process.spill import Shelf


class Tape:
    """Entries are queued by key, so that a step which only one dtype takes shifts no others."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[Any]] = defaultdict(list)
        self._shelf = Shelf()
        self._taken: Counter[Hashable] = Counter()
        self._device: torch.device | None = None
        self.missed = 0  # entries asked for since the last rewind that were not there

    def put(self, key: Hashable, entry: Any) -> Any:
        self._entries[key].append(mapped(self._shelf.put, entry))
        return entry

    def take(self, key: Hashable) -> Any:
        """The next entry, or None when this run has gone another way."""
        entries, index = self._entries.get(key, []), self._taken[key]
        self._taken[key] += 1
        if index >= len(entries):
            self.missed += 1
            return None
        return mapped(self._moved, entries[index])

    def _moved(self, value: Any) -> Any:
        value = self._shelf.get(value)
        return value.to(self._device) if self._device and isinstance(value, torch.Tensor) else value

    def rewind(self, device: torch.device | None) -> None:
        """For a run on `device`, if that is not the native run's."""
        self._device = device
        self._taken.clear()
        self.missed = 0
