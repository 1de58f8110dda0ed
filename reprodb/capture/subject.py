"""A case under test: built and run once unobserved, then rebuilt for each further run."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, Mapping

import torch

from reprodb.capture import environment, switches, tensors
from reprodb.capture.execution import Backward, execute
from reprodb.capture.instance import Instance
from reprodb.case import as_case, rules_of
from reprodb.errors import CaseError
from reprodb.records import Fact, Record

BUILD_SEED = 0
_SMALL_WEIGHTS = 2**26  # bytes; above this, weights are copied only if the run writes to them


class Subject:
    def __init__(
        self,
        build: Callable[[], Any],
        *,
        device: str | None,
        dtype: str | None,
        settings: Mapping[str, Fact],
        shared: bool,
    ) -> None:
        """`shared` says that every build returns the caller's own objects."""
        self._build = build
        self._device = environment.require_device(device) if device else None
        self._dtype = getattr(torch, dtype) if dtype else None
        self._settings = settings
        self._guard_weights = shared
        self._imported = switches.Snapshot()
        self._first: list[torch.Tensor] = []
        self.state: dict[str, torch.Tensor] = {}
        self.results: dict[str, torch.Tensor] = {}
        self.unstable: set[str] = set()
        self.module_names: set[str] = set()

    @contextlib.contextmanager
    def build(self, function: Callable[[], Any] | None = None) -> Iterator[Instance]:
        self._imported.restore()
        switches.apply(self._settings)
        switches.seed(BUILD_SEED)
        with Instance(as_case((function or self._build)())) as instance:
            switches.apply(self._settings)  # the caller's word is the last
            if self._first:
                known = {id(tensor) for tensor in self._first}
                fresh = [t for t in instance.state().values() if id(t) not in known]
                instance.private = {id(tensor) for tensor in fresh}
                instance.callback(fresh.clear)  # while they live, no other tensor has their ids
            if self._device or self._dtype:
                instance.convert(self._converted)
            yield instance

    def _converted(self, tensor: torch.Tensor) -> torch.Tensor:
        wide_float = tensor.is_floating_point() and tensor.element_size() > 1
        return tensor.to(device=self._device, dtype=self._dtype if wide_float else None)

    def run(self, replay: Mapping[str, torch.Tensor] | None = None) -> Record:
        """The unobserved run, from which the hashes are taken."""
        self.results, self._replayed = {}, set(replay or ())
        with self.build() as instance:
            instance.start_from(replay or {})
            live = instance.state()
            self._first = list(live.values())
            self.state = tensors.dense(live)
            self.case = instance.case
            record = Record("", rules=rules_of(self.case), state=tensors.hashed(self.state))
            weights = {name: t for name, t in self.state.items() if name.startswith("param.")}
            size = sum(tensor.numel() * tensor.element_size() for tensor in weights.values())
            guard = self._guard_weights or self.case.steps > 0 or size <= _SMALL_WEIGHTS
            versions = _versions(weights)
            settings, allocations = environment.settings(), environment.cuda_allocations()
            results = execute(instance, guarded=self._guarded(live, guard))
            self.module_names = {type(m).__module__ for m in instance.holdings.modules().values()}
        if not guard and _versions(weights) != versions:
            self._guard_weights = True
            return self.run(replay)
        if not results:
            raise CaseError("The model produced nothing to record. Have it return its tensors.")
        self.results = results
        devices = [tensor.device for tensor in (*results.values(), *self.state.values())]
        if environment.cuda_allocations() != allocations:
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        record.environment = {**environment.platform_facts(self.device), **settings}
        record.tensors = tensors.hashed(results)
        return record

    @staticmethod
    def _guarded(names: Mapping[str, Any], weights: bool) -> set[str]:
        return {name for name in names if weights or not name.startswith("param.")}

    @contextlib.contextmanager
    def rebuild(self) -> Iterator[Instance]:
        """A fresh build, with no caches or counters, holding the values of the first."""
        with self.build() as instance:
            self.unstable.update(set(instance.start_from(self.state)) - self._replayed)
            yield instance

    def rerun(
        self,
        instance: Instance,
        watching: ContextManager[Any] | None = None,
        backward: Backward = torch.autograd.backward,
    ) -> dict[str, torch.Tensor]:
        """Run a rebuilt instance, for the same names as the first run gave."""
        guarded = self._guarded(self.state, weights=False) | set(self.results)
        return execute(
            instance, guarded=guarded, updated=self.results, watching=watching, backward=backward
        )

    def matches(self, results: Mapping[str, torch.Tensor]) -> bool:
        return results.keys() == self.results.keys() and all(
            tensors.equal_bits(tensor, self.results[name]) for name, tensor in results.items()
        )


def _versions(weights: Mapping[str, torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in weights.values() if not tensor.is_inference()]
