"""One way of pairing two lists of tensors: some outright, and the rest by their order."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from reprodb.schema.links import Link, squeezed
from reprodb.schema.tensor_ids import TensorId
from reprodb.verdict.refactors import fitting
from reprodb.verdict.refactors.structure import Structure, last_word

_REACH = 64  # tensors that are passed over, at most, in search of a partner


def bias_of(name: TensorId) -> TensorId:
    before, weight, after = name.path.rpartition("weight")
    return TensorId(name.kind, f"{before}bias{after}" if weight else "")


def _interchangeable(one: Link, other: Link) -> bool:
    """Whether two links of single tensors join siblings of one shape."""
    shapes = [[*link.old.values(), *link.new.values()] for link in (one, other)]
    parents = [
        {name.path.rsplit(".", 2)[0] if name.path.count(".") > 1 else "" for name in link.old}
        for link in (one, other)
    ]
    return shapes[0] == shapes[1] and parents[0] == parents[1]


class Matching:
    def __init__(self, old: Structure, new: Structure, given: Iterable[Link] = ()) -> None:
        self._old, self._new = old, new
        self.links: list[Link] = []
        self._taken_old: set[TensorId] = set()
        self._taken_new: set[TensorId] = set()
        for link in given:
            self._add(link)
        self.fixed = len(self.links)  # the first links are the user's own

    def _add(self, link: Link | None) -> None:
        if link and self._taken_old.isdisjoint(link.old) and self._taken_new.isdisjoint(link.new):
            self.links.append(link)
            self._taken_old.update(link.old)
            self._taken_new.update(link.new)

    def _free(
        self, old: Iterable[TensorId], new: Iterable[TensorId]
    ) -> tuple[list[fitting.Named], list[fitting.Named]]:
        return (
            [(name, self._old.shape(name)) for name in old if name not in self._taken_old],
            [(name, self._new.shape(name)) for name in new if name not in self._taken_new],
        )

    def by_name(self, names: Iterable[TensorId]) -> None:
        for name in names:
            if name in self._old.state and name in self._new.state:
                self._add(
                    fitting.single((name, self._old.shape(name)), (name, self._new.shape(name)))
                )

    def by_hash(self, old: Iterable[TensorId], new: Iterable[TensorId]) -> None:
        """Values that only one tensor on each side has."""

        def unique(side: Structure, names: list[fitting.Named]) -> dict[str, fitting.Named]:
            counts = Counter(side.state[name].sha256 for name, _ in names)
            hashed = ((side.state[each[0]].sha256, each) for each in names)
            return {sha256: each for sha256, each in hashed if counts[sha256] == 1}

        before, after = map(unique, (self._old, self._new), self._free(old, new))
        for sha256 in filter(after.__contains__, before):
            self._add(fitting.single(before[sha256], after[sha256]))

    def by_shape(self, old: Sequence[TensorId], new: Sequence[TensorId]) -> None:
        """In order, among those of one shape. Those of one dtype come first."""

        def dtype_and_shape(side: Structure, name: TensorId) -> Hashable:
            return side.state[name].dtype, shape_alone(side, name)

        def shape_alone(side: Structure, name: TensorId) -> Hashable:
            return tuple(squeezed(side.shape(name)))

        for key in (dtype_and_shape, shape_alone):
            before, after = self._free(old, new)
            waiting: dict[Hashable, deque[fitting.Named]] = defaultdict(deque)
            for name, shape in after:
                waiting[key(self._new, name)].append((name, shape))
            for name, shape in before:
                if twins := waiting[key(self._old, name)]:
                    self._add(fitting.single((name, shape), twins.popleft()))

    def by_order(self, old: Sequence[TensorId], new: Sequence[TensorId]) -> None:
        """Matrices first. A bias goes where its weight went, and other vectors follow."""
        self._each_class(old, new, lambda shape: len(squeezed(shape)) > 1)
        placed_old, placed_new = set(), set()
        for link in list(self.links):
            before, after = ([bias_of(name) for name in side] for side in (link.old, link.new))
            placed_old.update(before)
            placed_new.update(after)
            if self._old.state.keys() >= {*before} and self._new.state.keys() >= {*after}:
                self._add(fitting.exactly(self._old.shapes(before), self._new.shapes(after)))
        loose = [n for n in old if n not in placed_old], [n for n in new if n not in placed_new]
        self._each_class(*loose, lambda shape: True)
        self._each_class(old, new, lambda shape: True)

    def keep_words(self) -> None:
        """Under a renamed parent, `gate` and `up` still mean what they did. So uncross them."""
        places = {name: at for at, link in enumerate(self.links) for name in link.new}
        for at in range(self.fixed, len(self.links)):
            if not self.links[at].one_to_one:
                continue
            (before,), (now,) = self.links[at].old, self.links[at].new
            words = 2 if last_word(before) in ("weight", "bias") else 1
            own = before.path.split(".")[-words:]
            other = places.get(TensorId(now.kind, *now.path.split(".")[:-words], *own), at)
            if (
                other >= self.fixed
                and not own[0].isdigit()
                and _interchangeable(self.links[at], self.links[other])
            ):
                first, second = self.links[at], self.links[other]
                self.links[at], self.links[other] = (
                    first._replace(new=second.new),
                    second._replace(new=first.new),
                )
                places.update(
                    {name: index for index in (at, other) for name in self.links[index].new}
                )

    def _each_class(
        self, old: Sequence[TensorId], new: Sequence[TensorId], wanted: Callable[[list[int]], bool]
    ) -> None:
        """Weights that train are kept apart from frozen and dead ones, where both sides tell."""
        known = bool(self._old.trained and self._new.trained)

        def of_class(side: Structure, names: Sequence[TensorId], kind: Hashable) -> list[TensorId]:
            alike = (name for name in names if (known and name in side.trained) == kind)
            return [name for name in alike if wanted(side.shape(name))]

        for kind in (True, False):
            self._in_order(
                *self._free(of_class(self._old, old, kind), of_class(self._new, new, kind))
            )

    def _in_order(self, old: list[fitting.Named], new: list[fitting.Named]) -> None:
        """Each old tensor takes the earliest new one that it fits, alone or with later ones."""
        misfits: set[str] = set()  # pairs of shapes, since each block of a model repeats them
        while old:
            link = None
            for at, (_, shape) in enumerate(new[:_REACH]):
                if (both := f"{old[0][1]}{shape}") not in misfits:
                    if link := fitting.single(old[0], new[at]) or fitting.several(old, new[at:]):
                        break
                    misfits.add(both)
            self._add(link)
            old = [each for each in old[1:] if each[0] not in self._taken_old]
            new = [each for each in new if each[0] not in self._taken_new]
