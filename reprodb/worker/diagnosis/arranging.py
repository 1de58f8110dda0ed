"""A case rearranged for a probe: run in smaller batches, padded, or compiled.

The pieces are joined again inside one forward pass. So the result has the case's own names and
shapes, gets the same default weighting, and is witnessed and judged as any other record is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Callable, Iterator

import torch

from reprodb.worker.built_case import BuiltCase
from reprodb.worker.diagnosis.accumulating import accumulated
from reprodb.worker.diagnosis.batching import Batch
from reprodb.worker.flatten import flatten
from reprodb.worker.loaded_case import LoadedCase


def _unflattened(outputs: dict[str, torch.Tensor]) -> Any:
    """Something that `flatten` gives these names again."""
    if "output" in outputs:
        return outputs["output"]
    return {name[len("output.") :]: tensor for name, tensor in outputs.items()}


def _joined(batch: Batch, size: int, outputs: dict[str, list[int]]) -> Any:
    if not outputs:  # the model may return its first sample's result alone
        return batch.run(0, size)
    parts = [flatten("output", batch.run(*piece)) for piece in batch.pieces(size)]
    joined = {}
    for name, (dim, rank) in outputs.items():
        shaped = [p[name] if p[name].dim() == rank else p[name].unsqueeze(dim) for p in parts]
        joined[name] = torch.cat(shaped, dim)
    return _unflattened(joined)


def _padded(built: BuiltCase, pad: Callable[..., Any], shapes: dict[str, list[int]]) -> Any:
    inputs = pad(*built.args, **built.kwargs)
    if isinstance(inputs, Mapping):
        output = built.case.model(**inputs)
    else:
        output = built.case.model(*(inputs if type(inputs) in (tuple, list) else [inputs]))
    found = flatten("output", output)
    cropped = {name: found[name][tuple(map(slice, shape))] for name, shape in shapes.items()}
    return _unflattened(cropped)


def arranged(
    *,
    size: int = 0,
    outputs: dict[str, list[int]] | None = None,
    reduction: str = "",
    pad_to: dict[str, list[int]] | None = None,
    compiled: bool = False,
) -> type[LoadedCase]:
    """Cases that run `size` samples at a time, or padded and cropped to the shapes `pad_to`.

    With a `reduction`, the pieces' own losses are added up. Otherwise `outputs` are joined along
    their batch dimensions, and the loss is set aside. Training stops at the first gradient.
    """

    class Arranged(LoadedCase):
        @contextlib.contextmanager
        def build(self, function: Callable[[], Any] | None = None) -> Iterator[BuiltCase]:
            with super().build(function) as built:
                case = built.case
                changes: dict[str, Any] = {"steps": 0, "optimizer": None, "fail_on": ()}
                forward: Callable[[], Any] = built.forward
                if reduction:
                    arguments = Batch(built), case.loss, size, reduction == "mean"
                    forward = functools.partial(accumulated, built, *arguments)
                    changes.update(loss=lambda total: total, predictions=None)
                elif pad_to is not None and case.pad is not None:
                    forward = functools.partial(_padded, built, case.pad, pad_to)
                    changes.update(loss=None)
                elif size:
                    forward = functools.partial(_joined, Batch(built), size, outputs or {})
                    changes.update(loss=None)
                if compiled:
                    changes.update(model=torch.compile(case.model))
                built.case = dataclasses.replace(case, **changes)
                built.forward = forward  # type: ignore[method-assign]
                yield built

    return Arranged
