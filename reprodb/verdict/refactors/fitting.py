"""Which tensors could hold the same numbers, by their shapes alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from reprodb.schema.links import Link, Shapes, squeezed, swapped
from reprodb.schema.tensor_ids import TensorId

Named = tuple[TensorId, list[int]]


def single(old: Named, new: Named) -> Link | None:
    """Reshaped or transposed. A patch convolution's [d, 3, p, p] is a linear layer's [d, 3pp]."""
    before, after = squeezed(old[1]), squeezed(new[1])
    if math.prod(before) != math.prod(after):
        return None
    link = Link(dict([old]), dict([new]))
    if before == after:
        return link
    if swapped(before) == after:
        return link._replace(transposed=True)
    merged = len(before) != len(after) and min(len(before), len(after)) > 1
    return link if merged and (before[0] == after[0] or before[-1] == after[-1]) else None


def _share(whole: list[int], axis: int, part: list[int], transposed: bool) -> int:
    """How much of the whole's axis a part takes up. Zero if it does not fit."""
    across = math.prod(whole) // whole[axis]
    length = math.prod(part) // across
    piece = squeezed([*whole[:axis], length, *whole[axis + 1 :]])
    return length if piece == (swapped(part) if transposed else squeezed(part)) else 0


def ways_to_join(whole: list[int], parts: Sequence[Named]) -> Iterator[tuple[Shapes, int, bool]]:
    """The first part, with the earliest others that fill the whole: parts, axis, transposed."""
    orientations = [False, True] if len(squeezed(whole)) > 1 else [False]
    for transposed in orientations:
        for axis in range(len(whole) if math.prod(whole) else 0):
            taken, left = {}, whole[axis]
            for name, shape in parts:
                share = _share(whole, axis, shape, transposed)
                if 0 < share <= left:
                    taken[name], left = shape, left - share
                if not (taken and left):
                    break
            if not left and len(taken) > 1:
                yield taken, axis, transposed


def several(old: Sequence[Named], new: Sequence[Named]) -> Link | None:
    """The first old tensor as a part of the first new one, or the other way round."""
    for parts, axis, transposed in ways_to_join(new[0][1], old):
        return Link(parts, dict(new[:1]), axis, transposed)
    for parts, axis, transposed in ways_to_join(old[0][1], new):
        return Link(dict(old[:1]), parts, axis, transposed)
    return None


def exactly(old: Shapes, new: Shapes, transposed: bool = False) -> Link | None:
    """With all of these tensors. `transposed` insists on that, as square ones cannot show it."""
    if len(old) == len(new) == 1:
        (before,), (after,) = old.values(), new.values()
        if transposed:
            return Link(old, new, 0, True) if _can_swap(before, after) else None
        same_size = math.prod(before) == math.prod(after)
        return single(*old.items(), *new.items()) or (Link(old, new) if same_size else None)
    whole, parts = sorted((old, new), key=len)
    (shape,) = whole.values()
    for taken, axis, swaps in ways_to_join(shape, list(parts.items())):
        if len(taken) == len(parts) and (swaps or not transposed):
            return Link(old, new, axis, swaps)
    return None


def _can_swap(before: list[int], after: list[int]) -> bool:
    return len(squeezed(before)) > 1 and swapped(before) == squeezed(after)
