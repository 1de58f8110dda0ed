"""What the parent can ask of a worker. In process, the Python API asks the same."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import time
import traceback
from typing import Any, Callable

import numpy as np
import torch

from reprodb.errors import CaseError, ReprodbError
from reprodb.schema.records import Environment, Fact, Record, split_target
from reprodb.worker import environment, memory, sources, switches, tensors
from reprodb.worker.diagnosis import arranging, questions
from reprodb.worker.loaded_case import LoadedCase
from reprodb.worker.loading import Loader
from reprodb.worker.measuring import Measurer, describe
from reprodb.worker.ranks import group, joining
from reprodb.worker.witness import draws
from reprodb.worker.witness.call import Call
from reprodb.worker.witness.modes import OperatorMode

_SLOW_SECONDS = 0.25
_LARGE_CASE = 10**7  # elements of state
_NO_RANKS = ("process group has not been initialized", "env:// rendezvous", "'LOCAL_RANK'")


class Server:
    """Holds one case at a time, from `run` until `close`."""

    def __init__(self, root: str, *, isolated: bool) -> None:
        self.loader = Loader(root, isolated)
        self.spoiled = False  # this process should not be given another case
        self._group = joining.facts("")
        self._clean: switches.Snapshot | None = None
        self._after_large_case = False
        self._measurer: Measurer | None = None
        self.loaded: LoadedCase | None = None

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method, turning whatever the user's code raises into a CaseError."""
        self._clean = self._clean or switches.Snapshot()
        if method == "close":  # which must work though the ranks are out of step
            return self.close()
        try:
            with group.together(self._explained):
                return getattr(self, method)(**arguments)
        except ReprodbError:
            self.spoiled |= group.size() > 1  # its process group may be in mid-operation
            raise
        except BaseException as error:
            # In process, Ctrl-C and pytest's skip and fail belong to the caller.
            if not (self.loader.isolated or isinstance(error, (Exception, SystemExit))):
                raise
            raise self._explained(error) from error

    def _explained(self, error: BaseException) -> CaseError:
        frames = traceback.extract_tb(error.__traceback__)
        # Registering an operator twice fails, and a failed CUDA call poisons its context.
        again = self.loader.executed_before
        self.spoiled |= any(f.name == "<module>" and f.filename in again for f in frames)
        self.spoiled |= torch.cuda.is_initialized()
        own = [frame for frame in frames if self.loader.owns(frame.filename)]
        lines = [f"{self.loader.label(f.filename)}:{f.lineno}: {f.line}" for f in own[-4:]]
        text = "".join(traceback.format_exception_only(type(error), error)).strip()
        if os.environ.get("REPRODB_DEBUG"):
            lines = traceback.format_tb(error.__traceback__)
        if not group.joined() and any(symptom in text for symptom in _NO_RANKS):
            text = f"{text.rstrip('.')}. To give it ranks, record it under torchrun."
        return CaseError(f"The case raised {text[:2000]}", "\n".join(lines))

    def environment(self, device: str | None) -> Environment:
        chosen = environment.require_device(device) if device else environment.best_device()
        return {
            **environment.platform_facts(chosen),
            **environment.settings(),
            **joining.facts(chosen.type),
        }

    def discover(self, target: str) -> list[dict[str, str]]:
        """Two targets name one case exactly when their "identity" is the same."""
        where = split_target(target)[0]
        return [
            {"name": name, "target": f"{where}:{name}", "identity": self._identity(function)}
            for name, function in self.loader.cases(target).items()
        ]

    def _identity(self, function: Callable[[], Any]) -> str:
        file, line = _definition(function)
        own = getattr(function, "__qualname__", "").isidentifier()  # not made by a factory
        return f"{os.path.realpath(file)}:{line}" if file and own else self.loader.home

    def run(
        self,
        target: str,
        device: str | None,
        dtype: str | None,
        settings: dict[str, Fact],
        case: Any = None,
        arrangement: dict[str, Any] | None = None,
    ) -> Record:
        """Hashes from one unobserved run of `target` or, in process, of `case`."""
        if self._after_large_case:  # not in `close`, which would slow a lone case down
            memory.release()
        if case is None:
            (case,) = self.loader.cases(target).values()
        shared = not callable(case)
        build = (lambda: case) if shared else self.loader.watching_imports()(case)
        kind = LoadedCase if arrangement is None else arranging.arranged(**arrangement)
        self.loaded = kind(build, device=device, dtype=dtype, settings=settings, shared=shared)
        self._function = case
        return self._first_run({})

    def replay(self, arrays: dict[str, np.ndarray]) -> Record:
        """Run again, starting from recorded values of this state."""
        assert self.loaded is not None
        before, state = self._record.state, self.loaded.state
        record = self._first_run({n: tensors.from_numpy(a, state[n]) for n, a in arrays.items()})
        record.replayed = {
            name: before[name].sha256
            for name in arrays
            if record.state[name].sha256 != before[name].sha256
        }
        return record

    def _first_run(self, replay: dict[str, torch.Tensor]) -> Record:
        assert self.loaded is not None
        started = time.monotonic()
        record = self._record = self.loaded.run(replay)
        self._slow = time.monotonic() - started > _SLOW_SECONDS
        self._after_large_case = sum(f.numel for f in record.state.values()) > _LARGE_CASE
        self._measurer = None
        file, line = _definition(self._function)
        record.sources, packages = sources.used_by(
            self.loader, file, getattr(self._function, "__name__", ""), self.loaded.module_names
        )
        record.environment.update(packages)
        if file:
            record.provenance.file, record.provenance.line = self.loader.label(file), line
        return record

    def built_state(self, whole: list[str]) -> Record:
        """These tensors as the case built them, to tell how they differ from a golden's."""
        assert self.loaded is not None
        record = Record("", state=self._record.state)
        for name in whole:
            describe(record.state[name], self.loaded.state[name])
            record.arrays[f"state/{name}"] = tensors.to_numpy(self.loaded.state[name])
        return record

    def drawn_state(self, target: str) -> list[str]:
        """The state that comes from torch's random numbers, and so may differ between releases."""
        assert self.loaded is not None
        with _Redraw():
            build = None
            if self.loader.isolated:  # module-level tensors are drawn on import
                self.loader.unload()
                (build,) = self.loader.cases(target).values()
            with self.loaded.build(build) as built:
                state = built.layout.logical(tensors.dense(built.state()))
        first = self.loaded.state
        return [n for n in first if n in state and not tensors.equal_bits(first[n], state[n])]

    def measure(
        self,
        steps: list[str],
        state: list[str],
        budget: float | None,
        whole: list[str],
        traced: bool = True,
    ) -> Record:
        """Take these further `steps` ("witness", "jitter", "repeat") and return all so far.

        `state` names the state to describe, and `whole` what to send whatever the budget:
        results by name, state as "state/<name>".
        """
        assert self.loaded is not None
        measurer = self._measurer = self._measurer or Measurer(self.loaded, self._record, traced)
        if "witness" in steps:
            measurer.witness()
        if "jitter" in steps:
            measurer.jitter()
        if "repeat" in steps:
            measurer.repeat(self._slow)
        measurer.describe_state(state)
        arrays = measurer.keep(float("inf") if budget is None else budget, set(whole))
        return Record(**{**vars(self._record), "arrays": arrays})

    def diagnose(self, question: str, **arguments: Any) -> Any:
        """Answer one of the questions that `explain` and `probe` ask about the present case."""
        assert self.loaded is not None
        if question == "trace":
            return self._measurer.trace.arrays(float("inf")) if self._measurer else {}
        return questions.answer(question, self.loaded, self.loader, arguments)

    def close(self) -> None:
        """Drop the case, and undo what it did to this process."""
        self.loaded = self._measurer = self._function = None
        self._record = Record("")
        self.loader.opened.clear()
        if self.loader.tainted or (self._clean is not None and not self._clean.restore()):
            self.spoiled = True
        self.spoiled |= joining.facts("") != self._group
        self._clean = None
        if self.loader.isolated:
            self.loader.unload()
            if "torch._dynamo" in sys.modules:
                sys.modules["torch._dynamo"].reset()


class _Redraw(OperatorMode):
    """Shifts every random stream, even one that the case seeds itself."""

    def handle(self, call: Call) -> Any:
        if call.name in draws.OPERATORS:
            call.run()
        return call.run()


def _definition(function: Callable[..., Any] | Any) -> tuple[str, int]:
    with contextlib.suppress(AttributeError, ValueError):
        code = inspect.unwrap(function).__code__
        if os.path.isfile(code.co_filename):
            return os.path.abspath(code.co_filename), code.co_firstlineno
    return "", 0
