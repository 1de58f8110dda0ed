"""Ranges of torch releases, as in --torch 2.5..2.13."""

from __future__ import annotations

import re
from dataclasses import dataclass

from reprodb import environments
from reprodb.errors import ReprodbError
from reprodb.schema.records import Fact

# The last patch of each release that reprodb supports.
KNOWN = (
    "2.1.2 2.2.2 2.3.1 2.4.1 2.5.1 2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1"
).split()

_NUMBER = r"[0-9]{1,4}(?:\.[0-9]{1,4}){0,2}"


@dataclass(frozen=True)
class Span:
    """Both ends are included, each with all that it is a prefix of: 2.13 takes in 2.13.1."""

    low: tuple[int, ...]
    high: tuple[int, ...]

    def __contains__(self, release: Fact) -> bool:
        number = (*environments.version(release).release, 0, 0)
        return self.low <= number[: len(self.low)] and number[: len(self.high)] <= self.high


def span(text: str) -> Span:
    found = re.fullmatch(rf"({_NUMBER})?(\.\.)?({_NUMBER})?", text.strip())
    if not found or not (found[1] or found[3]) or (found[3] and not found[2]):
        raise ReprodbError(f"Cannot read the range {text!r}. Write it as 2.5..2.13, 2.5.. or 2.5.")
    ends = found[1], found[3] if found[2] else found[1]
    low, high = (tuple(map(int, end.split("."))) if end else () for end in ends)
    if low[: len(high)] > high:
        raise ReprodbError(f"The range {text} runs backwards. Put the older release first.")
    return Span(low, high)


def listed(text: str) -> list[str]:
    """The releases in ranges and full version numbers, separated by commas, oldest first."""
    found: set[str] = set()
    for part in text.split(","):
        wanted = span(part)
        named = [".".join(map(str, end)) for end in (wanted.low, wanted.high) if len(end) == 3]
        matches = [*named, *(release for release in KNOWN if release in wanted)]
        if not matches:
            raise ReprodbError(
                f"No known torch release lies in {part}: they run from {KNOWN[0]} to {KNOWN[-1]}. "
                "Name any other in full, as in 2.15.0."
            )
        found.update(matches)
    return sorted(found, key=environments.version)
