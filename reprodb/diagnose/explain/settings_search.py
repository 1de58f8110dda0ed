"""The smallest set of settings under which a case gives its golden's bits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from reprodb.diagnose.explain.torch_settings import Settings
from reprodb.schema.records import Fact

MAX_TRIALS = 48


@dataclass
class SettingsSearch:
    """`attempt` runs the case and returns a digest of its bits, or None if it could not run."""

    attempt: Callable[[Settings], str | None]
    wanted: str
    present: str
    uncombined: Collection[str] = ()  # switches to try only by themselves

    def __post_init__(self) -> None:
        self._seen: dict[frozenset[tuple[str, Fact]], str | None] = {frozenset(): self.present}

    @property
    def trials(self) -> int:
        return len(self._seen) - 1

    def _bits(self, settings: Settings) -> str | None:
        key = frozenset(settings.items())
        if key not in self._seen:
            self._seen[key] = self.attempt(settings)
            # A race can hit the golden's bits by luck.
            if self._seen[key] == self.wanted and self.attempt(settings) != self.wanted:
                self._seen[key] = None
        return self._seen[key]

    def run(self, differing: Settings, known: Sequence[tuple[str, Fact]]) -> Settings | None:
        for candidate in self._candidates(differing, known):
            if self.trials >= MAX_TRIALS:
                break
            if self._bits(candidate) == self.wanted:
                return self._smallest(candidate)
        return None

    def _candidates(
        self, differing: Settings, known: Sequence[tuple[str, Fact]]
    ) -> Iterator[Settings]:
        yield differing
        singles = list(dict.fromkeys([*differing.items(), *known]))
        yield from (dict([single]) for single in singles)
        # Only a switch that moves the bits by itself is worth combining.
        moving = [s for s in singles if self._bits(dict([s])) not in (self.present, None)]
        moving = [single for single in moving if single[0] not in self.uncombined]
        yield from ({**differing, name: value} for name, value in moving)
        for size in range(2, len(moving) + 1):
            sets = (dict(chosen) for chosen in itertools.combinations(moving, size))
            yield from (chosen for chosen in sets if len(chosen) == size)

    def _smallest(self, enough: Settings) -> Settings:
        """Of a few settings every subset is tried. Of many, each needless one is dropped."""
        for name in list(enough) if len(enough) > 4 else ():
            fewer = {key: value for key, value in enough.items() if key != name}
            enough = fewer if self._bits(fewer) == self.wanted else enough
        for size in range(1, len(enough) if len(enough) <= 4 else 0):
            for chosen in itertools.combinations(enough.items(), size):
                if self._bits(dict(chosen)) == self.wanted:
                    return dict(chosen)
        return enough
