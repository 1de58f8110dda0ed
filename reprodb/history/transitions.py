"""The smallest transitions that join all the run groups of a case. Results have no say in them.

They are sorted into bins, never paired off, so the work grows with the number of records and only
within one release or two with the square of the number of environments.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from reprodb import environments
from reprodb.environments import Changes
from reprodb.history.run_groups import RunGroup, content_changes, lane

T = TypeVar("T")
_Pair = tuple[str, str]  # of environments, by digest


class Transition(NamedTuple):
    old: RunGroup
    new: RunGroup
    changes: Changes  # the suspects
    bundled: Changes  # what came as part of them


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def between(groups: Sequence[RunGroup]) -> list[Transition]:
    return _Map(groups).transitions()


class _Map:
    def __init__(self, groups: Sequence[RunGroup]) -> None:
        self._groups = sorted(groups, key=lambda runs: runs.content.rank)
        self._by_environment = {
            group[0].entry.environment: group
            for group in grouped(self._groups, lambda runs: runs.entry.environment)
        }
        self._facts = {name: in_one[0].facts for name, in_one in self._by_environment.items()}
        releases = {facts.get("torch") for facts in self._facts.values()}
        rank = {r: i for i, r in enumerate(sorted(releases, key=environments.order))}
        self._rank = {name: rank[facts.get("torch")] for name, facts in self._facts.items()}
        self._island = {name: name for name in self._facts}
        self._differences = functools.cache(self._split)
        self._neighbours = functools.cache(self._find_neighbours)

    def transitions(self) -> list[Transition]:
        pairs: list[tuple[RunGroup, RunGroup]] = []
        for group in grouped(self._groups, lambda runs: runs.content):
            at = {runs.entry.environment: runs for runs in group}
            pairs += [(at[old], at[new]) for old, new in self._neighbours(frozenset(at))]
        for in_one in self._by_environment.values():
            pairs += itertools.pairwise(in_one)
        for old, new in pairs:
            self._join(old.entry.environment, new.entry.environment)
        return [self._transition(*pair) for pair in (*pairs, *self._bridges())]

    def _transition(self, old: RunGroup, new: RunGroup) -> Transition:
        found, bundled = self._differences(old.entry.environment, new.entry.environment)
        if old.content is not new.content:
            found = {**found, **content_changes(old.content, new.content)}
        return Transition(old, new, found, bundled)

    def _split(self, old: str, new: str) -> tuple[Changes, Changes]:
        differences = environments.changes(self._facts[old], self._facts[new])
        found = environments.suspects(differences)
        return found, {key: pair for key, pair in differences.items() if key not in found}

    def _cost(self, old: str, new: str) -> tuple[int, bool, int]:
        found, bundled = self._differences(old, new)
        return len(found), "torch_build" in bundled, len(bundled)

    def _find_neighbours(self, names: frozenset[str]) -> list[_Pair]:
        ordered = sorted(names, key=lambda name: (self._rank[name], name))
        pairs = []
        for same_lane in grouped(ordered, lambda name: lane(self._facts[name])):
            for older, newer in itertools.pairwise(grouped(same_lane, self._rank.__getitem__)):
                pairs += self._mutually_nearest(older, newer)
        for same_release in grouped(ordered, self._rank.__getitem__):
            facts = [self._facts[name] for name in same_release]
            for key in sorted({key for known in facts for key in known}):
                if len({known.get(key) for known in facts}) > 1:
                    pairs += self._along(key, same_release)
        return list(dict.fromkeys(pairs))

    def _mutually_nearest(self, older: list[str], newer: list[str]) -> list[_Pair]:
        """Mutual, so that a library swapped within one release is not laid to the upgrade."""
        costs = {pair: self._cost(*pair) for pair in itertools.product(older, newer)}
        least: dict[str, tuple[int, bool, int]] = {}
        for pair, cost in costs.items():
            for name in pair:
                least[name] = min(cost, least.get(name, cost))
        return [(a, b) for (a, b), cost in costs.items() if cost == least[a] == least[b]]

    def _along(self, key: str, names: list[str]) -> Iterator[_Pair]:
        """Neighbours that differ in `key` and its parts alone."""
        free = {key, *environments.parts(key)}

        def rest(name: str) -> Hashable:
            return frozenset(item for item in self._facts[name].items() if item[0] not in free)

        def value(name: str) -> tuple[object, ...]:
            return environments.order(self._facts[name].get(key))

        for line in grouped(names, rest):
            values = grouped(sorted(line, key=value), lambda name: self._facts[name].get(key))
            for older, newer in itertools.pairwise(values):
                yield from self._mutually_nearest(older, newer)

    def _root(self, name: str) -> str:
        while self._island[name] != name:
            self._island[name] = self._island[self._island[name]]
            name = self._island[name]
        return name

    def _join(self, one: str, other: str) -> bool:
        one, other = self._root(one), self._root(other)
        self._island[one] = other
        return one != other

    def _bridges(self) -> Iterator[tuple[RunGroup, RunGroup]]:
        """Transitions in several facts at once, as few and as small as will join what is apart."""
        ordered = sorted(self._facts, key=lambda name: (self._rank[name], name))
        releases = grouped(ordered, self._rank.__getitem__)
        candidates = []
        for one, other in itertools.chain(
            *(itertools.combinations(names, 2) for names in releases),
            *(itertools.product(*adjacent) for adjacent in itertools.pairwise(releases)),
        ):
            if self._root(one) != self._root(other):
                transition = self._transition(*self._oriented(*self._closest(one, other)))
                upgrade = self._rank[one] != self._rank[other]
                candidates.append(
                    (
                        len(transition.changes),
                        upgrade,
                        len(transition.bundled),
                        one,
                        other,
                        transition,
                    )
                )
        for *_, one, other, transition in sorted(candidates, key=lambda candidate: candidate[:-1]):
            if self._join(one, other):
                yield transition.old, transition.new

    def _closest(self, one: str, other: str) -> tuple[RunGroup, RunGroup]:
        """A group in each environment, with contents as close in time as there are."""
        few, many = sorted((self._by_environment[one], self._by_environment[other]), key=len)
        pairs = []
        for runs in reversed(few):
            at = bisect.bisect_left(many, runs.content.rank, key=lambda p: p.content.rank)
            pairs += [(runs, near) for near in many[max(at - 1, 0) : at + 1]]
        return min(pairs, key=lambda pair: abs(pair[0].content.rank - pair[1].content.rank))

    def _oriented(self, one: RunGroup, other: RunGroup) -> tuple[RunGroup, RunGroup]:
        leading = next(iter(self._transition(one, other).changes))

        def position(runs: RunGroup) -> tuple[object, ...]:
            value = environments.order(runs.facts.get(leading))
            return self._rank[runs.entry.environment], runs.content.rank, value

        return (one, other) if position(one) <= position(other) else (other, one)
