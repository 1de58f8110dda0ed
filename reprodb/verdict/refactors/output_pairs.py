"""Pairing outputs. A name that survives keeps its meaning, and the others go by their shape."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from reprodb.schema.dtypes import is_float
from reprodb.schema.links import Link
from reprodb.schema.tensor_ids import TensorId
from reprodb.verdict.refactors.structure import Structure

_MAX_WAYS = 6
Pairs = list[tuple[TensorId, TensorId]]


def ways(old: Structure, new: Structure, given: Sequence[Link]) -> list[tuple[list[Link], bool]]:
    """Each with whether it takes two outputs of one shape in another order."""
    before = [name for name in old.outputs if not any(name in link.old for link in given)]
    after = [name for name in new.outputs if not any(name in link.new for link in given)]
    survivors = [(name, name) for name in before if name in after]
    lost, gained = _by_shape(old, before, but=after), _by_shape(new, after, but=before)
    choices = [list(itertools.islice(_among(lost[k], gained[k]), _MAX_WAYS)) for k in lost]
    found = []
    for choice in itertools.islice(itertools.product(*choices), _MAX_WAYS):
        pairs = itertools.chain(survivors, *choice)
        links = [Link(old.shapes([a]), new.shapes([b])) for a, b in pairs]
        found.append(([*given, *links], any(_crossed(each, before, after) for each in choice)))
    return found


def _by_shape(
    side: Structure, names: Sequence[TensorId], but: Sequence[TensorId]
) -> dict[object, list[TensorId]]:
    groups: dict[object, list[TensorId]] = defaultdict(list)
    for name in (name for name in names if name not in but):
        fingerprint = side.record.tensors[name]
        groups[is_float(fingerprint.dtype), tuple(fingerprint.shape)].append(name)
    return groups


def _among(old: list[TensorId], new: list[TensorId]) -> Iterator[Pairs]:
    longer = new if len(old) <= len(new) else old
    for chosen in itertools.permutations(longer, min(len(old), len(new))):
        both = (old, chosen) if len(old) <= len(new) else (chosen, new)
        yield list(zip(*both, strict=True))


def _crossed(pairs: Pairs, before: list[TensorId], after: list[TensorId]) -> bool:
    places = [at for _, at in sorted((before.index(a), after.index(b)) for a, b in pairs)]
    return places != sorted(places)
