"""Ranges of torch releases, as in --torch 2.5..2.13."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from reprodb import environments
from reprodb.errors import ReprodbError
from reprodb.schema.records import Fact

# The last patch of each release that reprodb was tested with. An installer may know later ones.
KNOWN = (
    "2.1.2 2.2.2 2.3.1 2.4.1 2.5.1 2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1"
).split()
OLDEST, _NEWEST = (environments.version(KNOWN[end]).release[:2] for end in (0, -1))

_FINAL = re.compile(r"([0-9]+\.[0-9]+\.[0-9]+)(\+.*)?")  # 2.13.0+cpu, but no release candidate
_NUMBER = r"[0-9]{1,4}(?:\.[0-9]{1,4}){0,2}"


@dataclass(frozen=True)
class Span:
    """Both ends are included, each with all that it is a prefix of: 2.13 takes in 2.13.1."""

    low: tuple[int, ...]
    high: tuple[int, ...]

    def __contains__(self, release: Fact) -> bool:
        number = (*environments.version(release).release, 0, 0)
        return self.low <= number[: len(self.low)] and number[: len(self.high)] <= self.high

    def __str__(self) -> str:
        return "..".join(map(_dotted, dict.fromkeys((self.low, self.high))))

    @property
    def exact(self) -> bool:
        return len(self.low) == 3 and self.low == self.high

    @property
    def known(self) -> bool:
        """Whether it ends no later than the newest known release."""
        return len(self.high) > 1 and self.high[:2] <= _NEWEST

    def gaps(self, releases: Sequence[str]) -> Iterator[str]:
        """How these releases, oldest first, fall short of the range."""
        inside = [release for release in releases if release in self]
        minors = [environments.version(release).release[:2] for release in inside]
        if not inside:
            yield f"{self} is left out"
        elif (len(self.low) > 1 and self.low[:2] < minors[0]) or minors[-1] < self.high[:2]:
            yield f"{self} is cut to {'..'.join(dict.fromkeys((inside[0], inside[-1])))}"
        pairs = ((old, new) for old, new in itertools.pairwise(minors) if old[0] == new[0])
        if holes := [f"{old[0]}.{n}" for old, new in pairs for n in range(old[1] + 1, new[1])]:
            yield f"{self} lacks {', '.join(holes)}"


def span(text: str) -> Span:
    found = re.fullmatch(rf"({_NUMBER})?(\.\.)?({_NUMBER})?", re.sub(r"\+\w+", "", text.strip()))
    if not found or not (found[1] or found[3]) or (found[3] and not found[2]):
        raise ReprodbError(f"Cannot read the range {text!r}. Write it as 2.5..2.13, 2.5.. or 2.5.")
    ends = found[1], found[3] if found[2] else found[1]
    low, high = (tuple(map(int, end.split("."))) if end else () for end in ends)
    if low[: len(high)] > high:
        raise ReprodbError(f"The range {text} runs backwards. Put the older release first.")
    return Span(low, high)


def spans(text: str) -> list[Span]:
    """Ranges and version numbers, separated by commas."""
    return [span(part) for part in text.split(",")]


def listed(wanted: Sequence[Span], available: Iterable[str]) -> list[str]:
    """The ends that are named in full, and the last available patch of each release between."""
    final = filter(None, map(_FINAL.fullmatch, available))
    numbers = sorted(tuple(map(int, found[1].split("."))) for found in final)
    chosen: set[tuple[int, ...]] = {
        end for each in wanted for end in (each.low, each.high) if len(end) == 3
    }
    for each in wanted:
        inside = (n for n in numbers if n >= OLDEST and _dotted(n) in each)
        chosen.update({number[:2]: number for number in inside}.values())
    return [_dotted(number) for number in sorted(chosen)]


def _dotted(number: Sequence[int]) -> str:
    return ".".join(map(str, number))
