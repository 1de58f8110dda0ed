"""Pairings of two models to try, the likeliest first. Float64 tells which one is right."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reprodb.schema.dtypes import is_float
from reprodb.schema.links import Link, Shapes, squeezed, swapped
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.verdict.refactors.matching import Matching
from reprodb.verdict.refactors.structure import TABLES, Structure

MAX_GUESSES = 48  # each takes two runs of the case
_MAX_PERMUTED = 4  # parts of a fused weight, as an LSTM has gates
_MAX_OUTPUT_WAYS = 6


@dataclass
class Guess:
    links: list[Link]
    plain: bool  # nothing but names and the order of use went into it, so no other is likelier

    def linked(self, side: int) -> set[TensorId]:
        """The old tensors that have a partner, for side 0, or the new ones, for 1."""
        return {
            name
            for link in self.links
            if link.old and link.new
            for name in (link.old, link.new)[side]
        }


def guesses(old: Structure, new: Structure, given: Sequence[Link] = ()) -> list[Guess]:
    """`given` are the user's own links, which every guess keeps."""
    rest = Matching(old, new, [link for link in given if not _is_weight(link)])
    for kinds in ((Kind.INPUT,), TABLES):
        before, after = old.of_kind(*kinds), new.of_kind(*kinds)
        rest.by_name(name for name in before if name in after and _alike(old, new, name))
        renamed = [n for n in before if n not in after], [n for n in after if n not in before]
        rest.by_hash(*renamed)
        rest.by_shape(*renamed)
    state = [link for link in rest.links if not _is_output(link)]
    own = [link for link in given if _is_weight(link)]
    ways = [list(_variants(old, new, links, own)) for links in _matchings(old, new, own)]
    outputs = _outputs(old, new, [link for link in given if _is_output(link)])
    places = [
        (way, variant, output)
        for way, variants in enumerate(ways)
        for variant, output in itertools.product(range(len(variants)), range(len(outputs)))
    ]
    certain = (old.traced and new.traced) or _same_keys(old, new) or len(ways) == 1
    certain &= len(ways[0]) == len(outputs) == 1 and all(map(_is_plain, ways[0][0]))
    return [
        Guess([*ways[way][variant], *state, *outputs[output]], certain)
        for way, variant, output in sorted(places, key=sum)[:MAX_GUESSES]
    ]


def _kind(link: Link) -> Kind:
    return next(iter({**link.old, **link.new})).kind


def _is_weight(link: Link) -> bool:
    return _kind(link) in (Kind.PARAM, Kind.MODULE)


def _is_output(link: Link) -> bool:
    return _kind(link) is Kind.OUTPUT


def _is_plain(link: Link) -> bool:
    """Whether there is only one way for the old numbers to lie in the new tensor."""
    before, after = (squeezed(next(iter(side.values()), [])) for side in link[:2])
    return link.one_to_one and len(before) == len(after)


def _alike(old: Structure, new: Structure, name: TensorId) -> bool:
    """A mask of booleans is no partner for one of floats, and no input is transposed."""
    before, after = old.state[name], new.state[name]
    kinds = before.dtype == after.dtype or (is_float(before.dtype) and is_float(after.dtype))
    return kinds and squeezed(before.shape) == squeezed(after.shape)


def _same_keys(old: Structure, new: Structure) -> bool:
    return old.shapes(old.weights) == new.shapes(new.weights)


def _pinned(old: Structure, new: Structure) -> list[TensorId]:
    """Names that must keep their meaning, since a checkpoint would load them without complaint.

    That leaves out a Sequential which gained or lost a member, and so was numbered anew.
    """

    def families(side: Structure) -> dict[str, Shapes]:
        found: dict[str, Shapes] = defaultdict(dict)
        for name in side.weights:
            found[re.sub(r"(?<![^.])\d+(?![^.])|weight$|bias$", "", name)][name] = sorted(
                side.shape(name)
            )
        return found

    after = families(new)
    return [n for key, members in families(old).items() if after[key] == members for n in members]


def _matchings(old: Structure, new: Structure, given: Sequence[Link]) -> list[list[Link]]:
    pinned, found = _pinned(old, new), dict[object, list[Link]]()
    orders = [
        (old.by_use(), new.by_use()),
        (old.by_call(), new.by_call()),
        (old.weights, new.weights),
    ]
    for order, first in [
        *((order, "") for order in orders),
        (orders[0], "name"),
        (orders[0], "hash"),
    ]:
        matching = Matching(old, new, given)
        matching.by_name(old.weights if first == "name" else pinned)
        if first == "hash":
            matching.by_hash(old.weights, new.weights)
        matching.by_order(*order)
        key = frozenset((*link.old, *link.new, *link[2:]) for link in matching.links)
        found.setdefault(key, matching.links)
    return sorted(
        found.values(), key=lambda links: -sum(len(each.old) + len(each.new) for each in links)
    )


def _variants(
    old: Structure, new: Structure, links: list[Link], given: Sequence[Link]
) -> Iterator[list[Link]]:
    """What shapes cannot show: the order of fused parts, and whether square ones are transposed."""
    free = [link for link in links if link not in given]
    parts = max((len(side) for link in free for side in link[:2]), default=1)
    orders = itertools.permutations(range(parts)) if parts <= _MAX_PERMUTED else [()]
    square = [link for link in free if _may_be_transposed(old, new, link)]
    for order, flipped in itertools.product(orders, [[], square][: 1 + bool(square)]):
        yield [
            link
            if link in given
            else _reordered(link, order)._replace(transposed=link.transposed or link in flipped)
            for link in links
        ]


def _may_be_transposed(old: Structure, new: Structure, link: Link) -> bool:
    """Only for another class of module. Within one, `x @ w.T` for `x @ w` is a bug."""
    parts = max(link.old, link.new, key=len).values()
    if link.transposed or any(len(squeezed(s)) < 2 or swapped(s) != squeezed(s) for s in parts):
        return False
    before, after = old.class_of(next(iter(link.old))), new.class_of(next(iter(link.new)))
    return (
        before != after
        if before and after
        else not _same_keys(old, new) and link.old.keys() != link.new.keys()
    )


def _reordered(link: Link, order: Sequence[int]) -> Link:
    def arranged(side: Shapes) -> Shapes:
        items = list(side.items())
        return dict(items[at] for at in order) if len(items) == len(order) > 1 else side

    return link._replace(old=arranged(link.old), new=arranged(link.new))


def _outputs(old: Structure, new: Structure, given: Sequence[Link]) -> list[list[Link]]:
    """A name that survives keeps its meaning. The others are tried among those of their shape."""
    named = {name for link in given for name in link.old}, {n for link in given for n in link.new}
    before = [name for name in old.outputs if name not in named[0]]
    after = [name for name in new.outputs if name not in named[1]]
    fixed = [*given, *(Link(old.shapes([n]), new.shapes([n])) for n in before if n in after)]
    groups: dict[object, tuple[list[TensorId], list[TensorId]]] = defaultdict(lambda: ([], []))
    for index, (side, own, other) in enumerate(((old, before, after), (new, after, before))):
        for name in (name for name in own if name not in other):
            fingerprint = side.record.tensors[name]
            groups[is_float(fingerprint.dtype), tuple(fingerprint.shape)][index].append(name)
    choices = [
        list(itertools.islice(_injections(*group), _MAX_OUTPUT_WAYS)) for group in groups.values()
    ]
    return [
        [*fixed, *(Link(old.shapes([a]), new.shapes([b])) for pairs in choice for a, b in pairs)]
        for choice in itertools.islice(itertools.product(*choices), _MAX_OUTPUT_WAYS)
    ]


def _injections(
    old: list[TensorId], new: list[TensorId]
) -> Iterator[list[tuple[TensorId, TensorId]]]:
    if len(old) <= len(new):
        return (
            list(zip(old, chosen, strict=True)) for chosen in itertools.permutations(new, len(old))
        )
    return (list(zip(chosen, new, strict=True)) for chosen in itertools.permutations(old, len(new)))


def for_the_worker(guess: Guess, old: Structure, new: Structure) -> list[Link]:
    """Outputs without a partner are left out. Other such tensors must not take an old name."""
    links, linked = [link for link in guess.links if link.old and link.new], guess.linked(1)
    for name in (name for name in (*new.state, *new.outputs) if name not in linked):
        if name.kind is Kind.OUTPUT:
            links.append(Link({}, new.shapes([name])))
        elif name in old.state:
            apart = name.apart_from({**old.state, **new.state})
            links.append(Link({apart: new.shape(name)}, new.shapes([name])))
    return links
