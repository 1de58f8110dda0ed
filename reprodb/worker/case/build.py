"""One build of a function case, which can be altered and run, and is then put back as it was."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Callable, Container, Iterable, Iterator

import numpy as np
import torch

from reprodb.case import Case
from reprodb.errors import CaseError
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.worker import tensors
from reprodb.worker.build import Build, Change
from reprodb.worker.case import batches
from reprodb.worker.case.contents import ModelContents, module_tensors
from reprodb.worker.case.flatten import Modules, flatten
from reprodb.worker.case.gradient_hooks import Sink
from reprodb.worker.case.old_names import Translation
from reprodb.worker.containers import is_builtin, is_list, mapped
from reprodb.worker.ranks import sharded
from reprodb.worker.ranks.layout import Layout

_MUTABLE = (dict, list, set, collections.deque)
_ADVICE = {
    "positional argument": "A tuple or list of inputs is spread over the model's arguments, and a "
    "mapping over its keywords. To pass one whole, wrap it: (inputs,).",
    "leaf Variable that requires grad": "If the model writes to its input, pass it a copy: "
    "lambda x: model(x.clone()).",
}


class FunctionBuild(Build):
    """A context manager: leaving it undoes every swap and whatever a run did to the modules."""

    def __init__(self, case: Case, layout: Layout | None = None, borrowed: bool = False) -> None:
        """`layout` is that of an earlier build. `borrowed` objects are the caller's own."""
        case, later = batches.unpacked(case)
        self._later = [(*arguments(inputs, _as_leaf), target) for inputs, target in later]
        self.sink: Sink | None = None  # takes large gradients as they come, in place of a result
        self.translation = Translation()
        contents = ModelContents(case.model, case.loss)
        self.args, self.kwargs = arguments(case.inputs, _as_leaf)
        self._given_modules: Modules = {}
        self.returned_modules: Modules = {}
        inputs = flatten(TensorId(Kind.INPUT), self.kwargs or self.args, self._given_modules)
        layout = layout or Layout(tensors.dense(inputs), case.batch_dim)
        super().__init__(case, contents, layout, borrowed)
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
        found = self.inputs()
        for number, (args, kwargs, target) in enumerate(self._later, 2):
            batch = TensorId(Kind.INPUT, f"batch{number}")
            found.update(
                {**flatten(batch, kwargs or args), **flatten(batch.child("target"), target)}
            )
        found.update(super().state())
        return {**found, **module_tensors(self._given_modules, but=found.values())}

    def is_average(self, name: TensorId) -> bool:
        """A function case has no variables beside its model in which to keep one."""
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
        if isinstance(loss, batches.WithTarget):
            loss = batches.WithTarget(loss.function, target)
        first = self.args, self.kwargs, self.case
        self.args, self.kwargs, self.case = args, kwargs, dataclasses.replace(self.case, loss=loss)
        try:
            yield
        finally:
            self.args, self.kwargs, self.case = first

    def set_aside_gradients(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if leaf.requires_grad and leaf.is_leaf:
                self.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    def swap(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        original = tensor.detach() if sharded.is_compressed(tensor) else tensor.data
        sharded.assign(tensor, values)
        if id(tensor) not in self.private:
            self.callback(_swap_back, tensor, original)

    def convert(self, change: Change, but: Container[int] = ()) -> None:
        self._convert_state(change, but)

    def _take(self, name: TensorId, tensor: torch.Tensor, values: torch.Tensor) -> None:
        if name.kind is Kind.INPUT:
            self._replace_numbers(tensors.dense({name: tensor})[name], values)
        super()._take(name, tensor, values)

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
    if inputs is None:
        return (), {}
    spread = tuple(inputs) if is_list(inputs) else (inputs,)
    return mapped(change, spread, is_builtin), {}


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
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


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
