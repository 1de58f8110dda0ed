"""One build of a case, which can be altered and run, and is then put back as it was."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Callable, Container, Iterable, Iterator, Sequence

import numpy as np
import torch

from reprodb.case import Case
from reprodb.errors import CaseError
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.worker import batch_sequence, tensors
from reprodb.worker.containers import is_builtin, is_list, mapped
from reprodb.worker.flatten import Modules, flatten
from reprodb.worker.gradient_hooks import Sink
from reprodb.worker.model_contents import ModelContents, module_tensors
from reprodb.worker.ranks import sharded, wrappers
from reprodb.worker.ranks.layout import Layout
from reprodb.worker.translating import Translation

_MUTABLE = (dict, list, set, collections.deque)
_ADVICE = {
    "positional argument": "A tuple or list of inputs is spread over the model's arguments, and a "
    "mapping over its keywords. To pass one whole, wrap it: (inputs,).",
    "leaf Variable that requires grad": "If the model writes to its input, pass it a copy: "
    "lambda x: model(x.clone()).",
}


class BuiltCase(contextlib.ExitStack):
    """A context manager: leaving it undoes every swap and whatever a run did to the modules."""

    def __init__(self, case: Case, layout: Layout | None = None, borrowed: bool = False) -> None:
        """`layout` is that of an earlier build. `borrowed` objects are the caller's own."""
        super().__init__()
        case, later = batch_sequence.unpacked(case)
        self.case = case
        self._later = [(*arguments(inputs, _as_leaf), target) for inputs, target in later]
        self.sink: Sink | None = None  # takes large gradients as they come, in place of a result
        self.translation = Translation()
        self._borrowed = borrowed
        self._last = self.enter_context(contextlib.ExitStack())  # when the parameters are back
        self.contents = ModelContents(case.model, case.loss)
        self.args, self.kwargs = arguments(case.inputs, _as_leaf)
        self._given_modules: Modules = {}
        self.returned_modules: Modules = {}
        inputs = flatten(TensorId(Kind.INPUT), self.kwargs or self.args, self._given_modules)
        self.layout = layout or Layout(tensors.dense(inputs), case.batch_dim)
        # Ids of the tensors that belong to this build alone, and so need no restoring.
        self.private: set[int] = set()
        given = (part for module in self._given_modules.values() for part in module.modules())
        for module in (*self.contents.modules().values(), *given):
            self.enter_context(_attributes_kept(module))
        self.set_aside_gradients(self.state().values())
        if isinstance(case.optimizer, torch.optim.Optimizer):
            self.enter_context(_optimizer_kept(case.optimizer))
            if case.scheduler is not None and not callable(case.scheduler):
                state = copy.deepcopy(case.scheduler.state_dict())
                self.callback(case.scheduler.load_state_dict, state)

    def inputs(self) -> dict[TensorId, torch.Tensor]:
        return flatten(TensorId(Kind.INPUT), self.kwargs or self.args)

    def state(self) -> dict[TensorId, torch.Tensor]:
        """The live tensors that a run starts from."""
        found = self.inputs()
        for number, (args, kwargs, target) in enumerate(self._later, 2):
            batch = TensorId(Kind.INPUT, f"batch{number}")
            found.update(
                {**flatten(batch, kwargs or args), **flatten(batch.child("target"), target)}
            )
        for kind, group in (
            (Kind.PARAM, self.contents.parameters()),
            (Kind.BUFFER, self.contents.buffers()),
            (Kind.CONSTANT, self.contents.constants()),
        ):
            found.update((TensorId(kind, path), tensor) for path, tensor in group.items())
        return {**found, **module_tensors(self._given_modules, but=found.values())}

    def state_after_run(self) -> dict[TensorId, torch.Tensor]:
        """With the new tensor wherever a run bound a constant's name to one of the same shape."""
        found = self.state()
        if any(name.kind is Kind.CONSTANT for name in found):
            for key, tensor in self.contents_now().constants().items():
                name = TensorId(Kind.CONSTANT, key)
                if name in found and found[name].shape == tensor.shape:
                    found[name] = tensor
        return found

    def is_average(self, name: TensorId) -> bool:
        """Whether a tensor is part of a script's copy of its weights."""
        return False

    def contents_now(self) -> ModelContents:
        return ModelContents(self.case.model, self.case.loss)

    def forward(self) -> Any:
        try:
            return self.case.model(*self.args, **self.kwargs)
        except (TypeError, RuntimeError) as error:
            for symptom, advice in _ADVICE.items():
                if symptom in str(error):
                    raise CaseError(f"The case raised {error!r}. {advice}") from error
            raise

    @contextlib.contextmanager
    def on_batch(self, index: int) -> Iterator[None]:
        """Of a training case's batches, which start again when they run out."""
        if not (index := index % (len(self._later) + 1)):
            yield
            return
        args, kwargs, target = self._later[index - 1]
        loss = self.case.loss
        if isinstance(loss, batch_sequence.WithTarget):
            loss = batch_sequence.WithTarget(loss.function, target)
        first = self.args, self.kwargs, self.case
        self.args, self.kwargs, self.case = args, kwargs, dataclasses.replace(self.case, loss=loss)
        try:
            yield
        finally:
            self.args, self.kwargs, self.case = first

    def started(self) -> None:
        """A script has no `forward`. It calls this, for a tracer, as its training begins."""

    def differentiating(self, roots: Sequence[torch.Tensor]) -> None:
        """And it calls this before each backward pass."""

    def set_aside_gradients(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if leaf.requires_grad and leaf.is_leaf:
                self.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    def swap(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Give a tensor other values, dtype or device, keeping its identity and its ties."""
        original = tensor.detach() if sharded.is_compressed(tensor) else tensor.data
        sharded.assign(tensor, values)
        if id(tensor) not in self.private:
            self.callback(_swap_back, tensor, original)

    def convert(
        self, change: Callable[[torch.Tensor], torch.Tensor], but: Container[int] = ()
    ) -> None:
        """Change the whole state, `but` for the tensors with these ids."""
        modules, recast = self.contents.modules().values(), False
        wrappers.require_unused(modules, self._borrowed)
        for tensor in (t for t in self.state().values() if id(t) not in but):
            before = tensor.detach()
            after = sharded.changed(before, change)
            if after is not before:
                recast |= (after.dtype, after.device) != (before.dtype, before.device)
                self.swap(tensor, after)
        for module in modules:
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
            if recast and isinstance(module, torch.nn.parallel.DistributedDataParallel):
                if not self.private.issuperset(map(id, module.parameters())):
                    self._last.callback(wrappers.rebuild_reducer, module)
                wrappers.rebuild_reducer(module)

    def start_from(
        self,
        values: Mapping[TensorId, torch.Tensor],
        state: Mapping[TensorId, torch.Tensor] | None = None,
    ) -> list[TensorId]:
        """Take these values where our `state` differs, and return the names of those that did."""
        differing = []
        for name, tensor in (state or self.state()).items():
            if name not in values:
                continue
            ours = tensors.dense({name: tensor})[name]
            if not tensors.equal_bits(ours, values[name]):
                differing.append(name)
                if sharded.is_sharded(tensor):
                    wrappers.require_unused(self.contents.modules().values(), self._borrowed)
                if ours.shape == values[name].shape == tensor.shape and not tensor.is_quantized:
                    if name.kind is Kind.INPUT:
                        self._replace_numbers(ours, values[name])
                    self.swap(tensor, tensors.with_strides(values[name], tensor))
        return differing

    def _replace_numbers(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """A float or an array among the inputs is a tensor only in the record."""

        def replaced(value: Any) -> Any:
            if isinstance(value, (float, np.floating, np.ndarray)):
                own = flatten(TensorId(Kind.INPUT), value)
                if len(own) == 1 and tensors.equal_bits(own.popitem()[1], old):
                    if isinstance(value, np.ndarray):
                        return new.numpy().astype(value.dtype)
                    return type(value)(new.item())
            return value

        self.args, self.kwargs = mapped(replaced, (self.args, self.kwargs), is_builtin)


def _swap_back(tensor: torch.Tensor, original: torch.Tensor) -> None:
    if tensor.is_leaf:
        tensor.grad = None
    sharded.assign(tensor, original)


def arguments(
    inputs: Any, change: Callable[[Any], Any] = lambda value: value
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A case's inputs as the model's arguments and keywords."""
    if isinstance(inputs, Mapping):
        return (), mapped(change, dict(inputs), is_builtin)
    spread = inputs if is_list(inputs) else () if inputs is None else (inputs,)
    return mapped(change, tuple(spread), is_builtin), {}


def _as_leaf(value: Any) -> Any:
    """An input such as `x.t()` is cut from its history, so that it has a gradient of its own."""
    derived = isinstance(value, torch.Tensor) and not value.is_leaf
    return value.detach().requires_grad_() if derived else value


@contextlib.contextmanager
def _attributes_kept(module: torch.nn.Module) -> Iterator[None]:
    """Forget caches, counters and buffers that a run assigns."""
    attributes, lazy = dict(vars(module)), hasattr(module, "_initialize_hook")
    contents = [(v, _items(v)) for v in attributes.values() if isinstance(v, _MUTABLE)]
    try:
        yield
    finally:
        if not lazy:  # a lazy module cannot be made uninitialised again
            vars(module).clear()
            vars(module).update(attributes)
            for container, saved in contents:
                # One that the run left alone may be frozen, or do more than store what it is given.
                if list(map(id, _items(container))) != list(map(id, saved)):
                    _refill(container, saved)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


@contextlib.contextmanager
def _optimizer_kept(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    state, groups = optimizer.state, optimizer.param_groups
    optimizer.state = copy.copy(state)
    optimizer.state.update({key: copy.deepcopy(value) for key, value in state.items()})
    optimizer.param_groups = [dict(group) for group in groups]
    try:
        yield
    finally:
        optimizer.state, optimizer.param_groups = state, groups
