"""What shapes cannot show about one pairing of weights, as variants of it to try."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from reprodb.schema.links import Link, Shapes, squeezed, swapped
from reprodb.verdict.refactors.structure import Structure, last_word, owner

_MAX_PERMUTED = 4  # parts of a fused weight, as an LSTM has gates; or siblings
_MAX_CHOICES = 3  # that are varied together

# One answer to an open question, for every block of the model: what to do to which link.
Answer = dict[int, Callable[[Link], Link]]


class Ambiguities:
    """A model's blocks are alike, so each question is answered once for all of them."""

    def __init__(self, old: Structure, new: Structure, links: Sequence[Link], fixed: int) -> None:
        """The first `fixed` links are the user's own."""
        self._old, self._new, self._links = old, new, links
        self._free = range(fixed, len(links))
        self.complete = True  # whether the variants cover every question
        self._questions = [*self._orders_of_parts(), *self._square_weights(), *self._siblings()]
        if len(self._questions) > _MAX_CHOICES:
            self.complete = False

    def variants(self) -> Iterator[list[Link]]:
        """Those with the fewest changes first."""
        questions = self._questions[:_MAX_CHOICES]
        picks = itertools.product(*(range(len(question)) for question in questions))
        for pick in sorted(picks, key=lambda pick: len(pick) - pick.count(0)):
            links = list(self._links)
            for question, index in zip(questions, pick, strict=True):
                for at, change in question[index].items():
                    links[at] = change(links[at])
            yield links

    def _permutations(self, count: int) -> list[tuple[int, ...]]:
        if count > _MAX_PERMUTED:
            self.complete = False
            return []
        return list(itertools.permutations(range(count)))

    def _orders_of_parts(self) -> Iterator[list[Answer]]:
        by_count = defaultdict(list)
        for at in self._free:
            by_count[max(len(self._links[at].old), len(self._links[at].new))].append(at)
        for count, places in by_count.items():
            if count > 1 and (orders := self._permutations(count)):
                yield [dict.fromkeys(places, _reordering(order)) for order in orders]

    def _square_weights(self) -> Iterator[list[Answer]]:
        if places := [at for at in self._free if self._may_be_transposed(self._links[at])]:
            yield [{}, dict.fromkeys(places, lambda link: link._replace(transposed=True))]

    def _may_be_transposed(self, link: Link) -> bool:
        """Only for another class of module. Within one, `x @ w.T` for `x @ w` is a bug."""
        parts = max(link.old, link.new, key=len).values()
        if link.transposed or any(len(squeezed(s)) < 2 or swapped(s) != squeezed(s) for s in parts):
            return False
        before, after = self._old.class_of(min(link.old)), self._new.class_of(min(link.new))
        return before != after if before and after else link.old.keys() != link.new.keys()

    def _siblings(self) -> Iterator[list[Answer]]:
        """Renamed layers of one shape under one parent, which may be used in either order."""
        layers: dict[str, list[int]] = defaultdict(list)
        for at in self._free:
            link = self._links[at]
            before, after = _layer(link.old), _layer(link.new)
            if link.one_to_one and last_word(before) != last_word(after):
                layers[after].append(at)
        groups: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
        for layer, places in layers.items():
            links = [self._links[at] for at in places]
            shapes = str([(*link.old.values(), *link.new.values()) for link in links])
            groups[owner(layer), shapes].append(places)
        alike = defaultdict(list)
        for (parent, shapes), members in groups.items():
            alike[re.sub(r"\d+", "", parent), shapes, len(members)].append(members)
        for (*_, count), blocks in alike.items():
            if count > 1 and (orders := self._permutations(count)):
                yield [self._exchanged(blocks, order) for order in orders]

    def _exchanged(self, blocks: list[list[list[int]]], order: Sequence[int]) -> Answer:
        return {
            at: _giving_to(self._links[other].new)
            for members in blocks
            for own, index in zip(members, order, strict=True)
            for at, other in zip(own, members[index], strict=True)
        }


def _layer(shapes: Shapes) -> str:
    """A weight and its bias belong together. Any other parameter stands alone."""
    name = next(iter(shapes))
    return owner(name.path) if last_word(name) in ("weight", "bias") else name.path


def _giving_to(new: Shapes) -> Callable[[Link], Link]:
    return lambda link: link._replace(new=new)


def _reordering(order: Sequence[int]) -> Callable[[Link], Link]:
    def arranged(side: Shapes) -> Shapes:
        items = list(side.items())
        return dict(items[at] for at in order) if len(items) > 1 else side

    return lambda link: link._replace(old=arranged(link.old), new=arranged(link.new))
