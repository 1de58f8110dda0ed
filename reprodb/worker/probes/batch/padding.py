"""A case run on padded inputs, with the padding cut from its outputs again."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterator, NamedTuple

import torch

from reprodb.schema.tensor_ids import OUTPUT, Kind, TensorId, parse_id
from reprodb.worker.case.build import FunctionBuild, arguments
from reprodb.worker.case.flatten import flatten
from reprodb.worker.tensors import unobserved


class _Padding(NamedTuple):
    """Of one dimension."""

    length: int
    added: int
    before: int


def _paddings(plain: torch.Tensor, padded: torch.Tensor) -> Iterator[_Padding]:
    """Found by looking for the input in its padded form. Nothing, if it is not there."""
    added = [long - short for short, long in zip(plain.shape, padded.shape)]
    if plain.dim() == padded.dim() and any(added):
        for starts in itertools.product(*(range(more + 1) for more in added)):
            window = tuple(slice(at, at + length) for at, length in zip(starts, plain.shape))
            if torch.equal(padded[window], plain.to(padded)):
                yield from (p for p in map(_Padding, plain.shape, added, starts) if p.added)
                return


def _window(length: int, added: int, paddings: list[_Padding]) -> slice:
    """As for the input that grew most alike, and in proportion where the model has a stride."""
    like = min(
        paddings,
        key=lambda p: (p.added != added, p.length != length, -p.before),
        default=_Padding(length, 1, 0),
    )
    start = max(added, 0) * like.before // like.added
    return slice(start, start + length)


def padded(
    built: FunctionBuild, pad: Callable[..., Any], shapes: dict[str, list[int]]
) -> dict[TensorId, torch.Tensor]:
    args, kwargs = arguments(pad(*built.args, **built.kwargs))
    with unobserved():
        plain = built.inputs().values()
        longer = flatten(TensorId(Kind.INPUT), kwargs or args).values()
        paddings = [p for pair in itertools.product(plain, longer) for p in _paddings(*pair)]
    found = flatten(OUTPUT, built.case.model(*args, **kwargs))
    return {
        name: found[name][
            tuple(
                _window(n, long - n, paddings) for n, long in zip(shapes[name], found[name].shape)
            )
        ]
        for name in map(parse_id, shapes)
    }
