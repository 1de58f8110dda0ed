"""A record's per-module trace, read back, and the pairing of one trace's calls with another's."""

from __future__ import annotations

import difflib
import json
import re
from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reprodb.errors import StoreError
from reprodb.schema.decoding import decode
from reprodb.schema.records import Record


@dataclass
class _Table:
    complete: bool
    calls: list[tuple[str, str, int]]
    tensors: list[tuple[str, list[int], str, float, int]]
    points: list[tuple[int, str, str, int, int, bool]]


class ModuleCall(NamedTuple):
    name: str
    kind: str
    parent: int


class Reading(NamedTuple):
    dtype: str
    shape: list[int]
    bits: str
    norm: float
    nonfinite: int
    native: np.ndarray
    tied: np.ndarray | None  # the witness that adopted the native run's ties
    witness: np.ndarray | None


class Point(NamedTuple):
    call: int
    kind: str
    slot: str
    other: int
    reading: Reading | None
    differentiable: bool


@dataclass
class Trace:
    calls: list[ModuleCall]
    points: list[Point]
    complete: bool


def read(record: Record) -> Trace | None:
    text = record.array("trace", "table")
    if text is None:
        return None
    try:
        table = decode(_Table, json.loads(text.tobytes()))
        count = len(table.tensors)
        native, tied, witness = (_rows(record, k, count) for k in ("native", "tied", "witness"))
        readings = []
        for fields, own, adopted, free in zip(table.tensors, native, tied, witness, strict=True):
            if own is None:
                raise ValueError("a sketch is missing")
            readings.append(Reading(*fields, own, free if adopted is None else adopted, free))
        calls = [ModuleCall(*fields) for fields in table.calls]
        points = [
            Point(call, kind, slot, other, readings[row] if row >= 0 else None, differentiable)
            for call, kind, slot, other, row, differentiable in table.points
        ]
        if not all(0 <= p.call < len(calls) and -1 <= p.other < len(calls) for p in points) or any(
            not -1 <= call.parent < index for index, call in enumerate(calls)
        ):
            raise ValueError("it names a call that it does not hold")
    except (ValueError, IndexError, RecursionError) as error:
        raise StoreError(
            f"The trace in record {record.id} is damaged ({error}). Record the case again."
        ) from None
    return Trace(calls, points, table.complete)


def _rows(record: Record, kind: str, count: int) -> list[np.ndarray | None]:
    array = record.array("trace", kind)
    if array is None:
        return [None] * count
    return [None if np.isnan(row).any() else row for row in array.reshape(count, -1)]


def pair_calls(old: Sequence[ModuleCall], new: Sequence[ModuleCall]) -> dict[int, int]:
    """Each old call's place among the new, where it has one.

    A module inserted into a Sequential renumbers those after it, so names are also tried without
    their numbers. One replaced by another class keeps its name, and so its place.
    """
    if [call.name for call in old] == [call.name for call in new]:
        return {index: index for index in range(len(old))}
    exact = _matched(*([(c.name, c.kind) for c in calls] for calls in (old, new)))
    loose = _matched(
        *([(re.sub(r"\d+", "", c.name), c.kind) for c in calls] for calls in (old, new))
    )
    pairs = loose if len(loose) > len(exact) else exact
    taken = set(pairs.values())
    spare = [index for index in range(len(new)) if index not in taken]
    for index, call in enumerate(old):
        if index not in pairs:
            match = next((i for i in spare if new[i].name == call.name), None)
            if match is not None:
                pairs[index] = match
                spare.remove(match)
    return pairs


def pair_across(
    old: Sequence[ModuleCall], new: Sequence[ModuleCall], keys: Mapping[str, Sequence[str]] | None
) -> tuple[dict[int, int], set[int]]:
    """`pair_calls` across a refactor that maps these `keys`, and the old calls that stayed alike.

    A container may have taken over a norm or a residual, so what goes in and out says nothing.
    """
    modules = {
        old.rpartition(".")[0]: [k.rpartition(".")[0] for k in new]
        for old, new in (keys or {}).items()
    }
    if keys is None or [call.name for call in old] == [call.name for call in new]:
        pairs = pair_calls(old, new)
        return pairs, set(pairs)
    joined = Counter(name for names in modules.values() for name in names)
    counts = [Counter(call.name for call in calls) for calls in (old, new)]
    renamed = {
        name: now[0]
        for name, now in modules.items()
        if name and len(now) == joined[now[0]] == 1 and counts[0][name] == counts[1][now[0]]
    }
    new_names = set(renamed.values())
    pairs = _matched(
        [renamed.get(c.name) or _by_class(c, modules) for c in old],
        [c.name if c.name in new_names else _by_class(c, joined) for c in new],
    )
    pairs[0] = 0
    containers = [{call.parent for call in calls} for calls in (old, new)]
    alike = {a for a, b in pairs.items() if not a or not (a in containers[0] or b in containers[1])}
    for before, after in sorted(pairs.items(), reverse=True):
        parents = old[before].parent, new[after].parent
        if min(parents) >= 0 and parents[0] not in pairs and parents[1] not in pairs.values():
            pairs[parents[0]] = parents[1]
    return pairs, alike


def _by_class(call: ModuleCall, holders: Container[str]) -> tuple[str, str | None]:
    """One that was not renamed goes by its class, unless it holds weights that went elsewhere."""
    return call.kind, call.name if call.name in holders else None


def _matched(old: Sequence[Hashable], new: Sequence[Hashable]) -> dict[int, int]:
    """The ends go first: among repeated layers, the longest common run may be the wrong one."""
    start, end, shorter = 0, 0, min(len(old), len(new))
    while start < shorter and old[start] == new[start]:
        start += 1
    while start + end < shorter and old[-1 - end] == new[-1 - end]:
        end += 1
    middles = old[start : len(old) - end], new[start : len(new) - end]
    inner = difflib.SequenceMatcher(None, *middles, autojunk=False).get_matching_blocks()
    blocks = [(0, 0, start), (len(old) - end, len(new) - end, end)]
    blocks += [(start + a, start + b, size) for a, b, size in inner]
    return {a + offset: b + offset for a, b, size in blocks for offset in range(size)}
