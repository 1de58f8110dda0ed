"""One model as pairing sees it: its tensors, their modules, and the order of their use."""

from __future__ import annotations

from collections.abc import Sequence

from reprodb.schema.calls import Usage
from reprodb.schema.records import Record
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.verdict import trace

WEIGHTS = (Kind.PARAM, Kind.MODULE)
TABLES = (Kind.BUFFER, Kind.CONSTANT)


def owner(path: str) -> str:
    return path.rpartition(".")[0]


def last_word(name: str) -> str:
    return name.rpartition(".")[2]


def traced_usage(record: Record) -> Usage:
    """Every golden with a trace knows this, whichever release recorded it."""
    whole = trace.read(record) or trace.Trace([], [], False)
    reached = [point.slot for point in whole.points if point.kind == "param" and whole.complete]
    return {"calls": [[c.name, c.kind] for c in whole.calls], "parameters": reached[::-1]}


class Structure:
    def __init__(self, record: Record, usage: Usage) -> None:
        self.record, self.state = record, record.state
        self.weights = self.of_kind(*WEIGHTS)
        self.outputs = [name for name in record.tensors if name.kind is Kind.OUTPUT]
        self.trained = {n for n in self.weights if n.as_kind(Kind.PARAM_GRAD) in record.tensors}
        self.traced = bool(usage["calls"])
        self._classes = {call[0]: call[1] for call in usage["calls"]}
        self._called = {name: at for at, name in enumerate(self._classes)}
        reached = dict.fromkeys(map(owner, usage["parameters"]))
        self._reached = {name: at for at, name in enumerate(reached)}

    def of_kind(self, *kinds: Kind) -> list[TensorId]:
        return [name for name in self.state if name.kind in kinds]

    def shape(self, name: TensorId) -> list[int]:
        return (self.state.get(name) or self.record.tensors[name]).shape

    @staticmethod
    def key(name: TensorId) -> str:
        """Weights and buffers as in `state_dict()`. Inputs and outputs as in a report."""
        return name if name.kind in (Kind.INPUT, Kind.OUTPUT) else name.path

    def shapes(self, names: Sequence[TensorId]) -> dict[TensorId, list[int]]:
        return {name: self.shape(name) for name in names}

    def class_of(self, name: TensorId) -> str | None:
        """Of the module that holds a tensor, if that was called."""
        return self._classes.get(owner(name.path))

    def by_use(self) -> list[TensorId]:
        """As the gradients show. Without any, as their modules are called; the uncalled last."""

        def place(name: TensorId) -> tuple[int, int]:
            module = owner(name.path)
            if module in self._reached:
                return 0, self._reached[module]
            return 1, self._called.get(module, len(self._called))

        return sorted(self.weights, key=place)

    def by_call(self) -> list[TensorId]:
        """A module that is never called counts as its parent, which may use its weights."""

        def place(name: TensorId) -> int:
            module = owner(name.path)
            while module and module not in self._called:
                module = owner(module)
            return self._called.get(module, 0)

        return sorted(self.weights, key=place)
