"""A case rearranged for a probe: run in smaller batches, padded, or compiled.

The pieces are joined again inside one forward pass. So the result has the case's own names and
shapes, gets the same default weighting, and is witnessed and judged as any other record is.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode

from reprodb.capture.execution import execute
from reprodb.capture.flatten import flatten
from reprodb.capture.instance import Instance
from reprodb.capture.subject import Subject
from reprodb.capture.witness.call import mapped
from reprodb.capture.witness.modes import Observer
from reprodb.errors import CaseError, suggest


class Batch:
    """Which of an instance's inputs hold samples, and along which dimension."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        given, inputs = instance.case.batch_dim, instance.inputs()
        for name in given if isinstance(given, Mapping) else ():
            if name not in inputs:
                raise CaseError(f'"batch_dim" names {name!r}. {suggest(str(name), inputs)}')
        named = given if isinstance(given, Mapping) else dict.fromkeys(inputs, given)
        real = {id(tensor) for tensor in _tensors((instance.args, instance.kwargs))}
        dims = {
            name: dim
            for name, dim in named.items()
            if dim is not None
            and id(inputs[name]) in real
            and -inputs[name].dim() <= dim < inputs[name].dim()
        }
        self.size = next((inputs[name].shape[dim] for name, dim in dims.items()), 0)
        self.dims = {n: dim for n, dim in dims.items() if inputs[n].shape[dim] == self.size}
        if isinstance(given, Mapping) and len(self.dims) < sum(
            d is not None for d in given.values()
        ):
            raise CaseError('The dimensions in "batch_dim" must exist, and have one length.')
        self._by_id = {id(inputs[name]): dim for name, dim in self.dims.items()}

    def run(self, start: int, count: int) -> Any:
        def piece(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in self._by_id or count == self.size:
                return tensor
            return tensor.narrow(self._by_id[id(tensor)], start, count).clone()

        args, kwargs = _rebuilt((self._instance.args, self._instance.kwargs), piece)
        return self._instance.case.model(*args, **kwargs)

    def pieces(self, size: int) -> list[tuple[int, int]]:
        pieces = [(start, min(size, self.size - start)) for start in range(0, self.size, size)]
        if size > 1 and pieces[-1][1] == 1:  # no sample is left on its own
            pieces[-2:] = [(pieces[-2][0], size + 1)]
        return pieces


def _rebuilt(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _rebuilt(item, change) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_rebuilt(item, change) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _rebuilt(value, note)
    return found


def layout(subject: Subject) -> dict[str, Any]:
    """Where the samples are. An output's batch dimension is the one that follows the input's."""
    with subject.rebuild() as instance:
        batch, case = Batch(instance), instance.case
        found: dict[str, Any] = {
            "size": batch.size,
            "inputs": list(batch.dims),
            "loss": case.loss is not None,
            "pad": case.pad is not None,
            "smallest": 0,
            "outputs": {},
            "problem": "",
        }
    # Batch norm in training mode refuses a lone sample, and is just what is being looked for.
    for size in (size for size in (1, 2) if size < batch.size):
        observer = Observer()
        with subject.rebuild() as instance:
            instance.case = dataclasses.replace(instance.case, loss=None, steps=0, optimizer=None)
            instance.forward = functools.partial(Batch(instance).run, 0, size)  # type: ignore[method-assign]
            try:
                results = execute(instance, guarded=subject.state, watching=observer.watching())
            except Exception as error:
                found["problem"] = found["problem"] or str(error).strip().split("\n")[0][:160]
                continue
        for name, part in results.items():
            whole = subject.results.get(name)
            if name.startswith("output") and whole is not None:
                if size == 1 and part.dim() < whole.dim():  # squeezed
                    part = part.reshape(1, *part.shape) if whole.shape[1:] == part.shape else part
                sizes = list(zip(part.shape, whole.shape))
                dims = [dim for dim, (ours, all) in enumerate(sizes) if ours != all]
                follows = (
                    len(dims) == 1 and sizes[dims[0]][0] * batch.size == sizes[dims[0]][1] * size
                )
                if follows and part.dim() == whole.dim():
                    found["outputs"][name] = [dims[0], whole.dim()]
        return {**found, "smallest": size, "random": bool(observer.draws.digest)}
    return found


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


class _Targets(TorchFunctionMode):
    """Shows a loss only these samples of the per-sample tensors that it holds, such as labels."""

    def __init__(self, dims: dict[int, int], start: int, count: int) -> None:
        super().__init__()
        self._dims, self._piece = dims, (start, count)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def piece(value: Any) -> Any:
            dim = self._dims.get(id(value))
            return value if dim is None else value.narrow(dim, *self._piece)

        kwargs = {key: mapped(piece, value) for key, value in (kwargs or {}).items()}
        return func(*mapped(piece, tuple(args)), **kwargs)


def _accumulated(instance: Instance, batch: Batch, loss: Any, size: int, mean: bool) -> Any:
    inputs = instance.inputs()
    dims = {id(inputs[name]): dim for name, dim in batch.dims.items()}
    usual = next(iter(batch.dims.values()))
    for tensor in instance.holdings.constants().values():
        fitting = [d for d in (usual, 0) if -tensor.dim() <= d < tensor.dim()]
        for dim in (d for d in fitting if tensor.shape[d] == batch.size):
            dims.setdefault(id(tensor), dim)
    total: Any = 0
    for start, count in batch.pieces(size):
        output = batch.run(start, count)
        with _Targets(dims, start, count):
            part = loss(output)
        total = total + (part * (count / batch.size) if mean and count < batch.size else part)
    return total


def _padded(instance: Instance, pad: Callable[..., Any], shapes: dict[str, list[int]]) -> Any:
    inputs = pad(*instance.args, **instance.kwargs)
    if isinstance(inputs, Mapping):
        output = instance.case.model(**inputs)
    else:
        output = instance.case.model(*(inputs if type(inputs) in (tuple, list) else [inputs]))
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
) -> type[Subject]:
    """Subjects that run `size` samples at a time, or padded and cropped to the shapes `pad_to`.

    With a `reduction`, the pieces' own losses are added up. Otherwise `outputs` are joined along
    their batch dimensions, and the loss is set aside. Training stops at the first gradient.
    """

    class Arranged(Subject):
        @contextlib.contextmanager
        def build(self, function: Callable[[], Any] | None = None) -> Iterator[Instance]:
            with super().build(function) as instance:
                case = instance.case
                changes: dict[str, Any] = {"steps": 0, "optimizer": None, "fail_on": ()}
                forward: Callable[[], Any] = instance.forward
                if reduction:
                    arguments = Batch(instance), case.loss, size, reduction == "mean"
                    forward = functools.partial(_accumulated, instance, *arguments)
                    changes.update(loss=lambda total: total, predictions=None)
                elif pad_to is not None and case.pad is not None:
                    forward = functools.partial(_padded, instance, case.pad, pad_to)
                    changes.update(loss=None)
                elif size:
                    forward = functools.partial(_joined, Batch(instance), size, outputs or {})
                    changes.update(loss=None)
                if compiled:
                    changes.update(model=torch.compile(case.model))
                instance.case = dataclasses.replace(case, **changes)
                instance.forward = forward  # type: ignore[method-assign]
                yield instance

    return Arranged
