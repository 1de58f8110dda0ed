"""One run of a script. Its weights and batches appear as it goes, and are dealt with then."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Container, ContextManager, Mapping, Sequence

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from reprodb.case import Case
from reprodb.errors import CaseError
from reprodb.schema import steps as step_table
from reprodb.schema.records import Environment, Fact, Script
from reprodb.schema.tensor_ids import LOSS, LR, Kind, TensorId
from reprodb.worker import environment, reads, switches, tensors, trace_arrays
from reprodb.worker.built_case import BuiltCase
from reprodb.worker.execution import Backward, run_backward
from reprodb.worker.model_contents import ModelContents
from reprodb.worker.ranks import sharded, wrappers
from reprodb.worker.scripts import variables
from reprodb.worker.scripts.intercepting import Interceptor, parameters_of
from reprodb.worker.scripts.launching import Launcher
from reprodb.worker.shelf import Shelved

MAX_DATA = 512  # tensors of one step that are fingerprinted
MAX_BACKWARDS = 2048  # for one step
_HOW_IT_SEES = "reprodb sees the optimizers that derive from torch.optim.Optimizer, in its process."


class Stop(BaseException):
    """Ends the script. Not an Exception, which its own code might catch."""


class BuiltScript(BuiltCase):
    def __init__(
        self,
        launcher: Launcher,
        script: Script,
        settings: Mapping[str, Fact],
        given: Callable[[TensorId], torch.Tensor | None],
    ) -> None:
        """`given` has the values to put in place of the script's own weights and batches."""
        super().__init__(
            Case(lambda: None, loss=lambda loss: loss, steps=script.steps, batch_dim=None)
        )
        self.launcher, self._script, self._settings, self._given = (
            launcher,
            script,
            settings,
            given,
        )
        self._changes: list[Callable[[torch.Tensor], torch.Tensor]] = []
        self._swapped: Any = WeakIdKeyDictionary()
        self.callback(self._swap_back)
        self._taken: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}  # in this step, by id
        self._pieces = self._backwards = 0
        self._loss: Any = 0.0
        self._problem: CaseError | None = None
        self._tabulate = self._stopped = False
        self.keeps_start = self.resumed = self.may_end = False
        self.start = Shelved()  # the weights and batches that were used, if it `keeps_start`
        self.results = Shelved()
        self.differing: list[TensorId] = []  # from what was `given`
        self.environment: Environment = {}
        self.losses: list[torch.Tensor] = []
        self.rates: list[float] = []
        self.table: list[np.ndarray] = []

    def convert(
        self, change: Callable[[torch.Tensor], torch.Tensor], but: Container[int] = ()
    ) -> None:
        self._changes.append(change)

    @property
    def is_converted(self) -> bool:
        return bool(self._changes)

    def swap(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Only what outlives the run is put back, such as a library's cache."""
        if id(tensor) not in self.private:
            self._swapped.setdefault(tensor, tensor.data)
        sharded.assign(tensor, values)

    def _swap_back(self) -> None:
        for tensor, original in list(self._swapped.items()):
            sharded.assign(tensor, original)

    def run(
        self, watching: ContextManager[Any] | None = None, backward: Backward = run_backward
    ) -> None:
        """All that comes before training runs as it always does. `watching` is entered then."""
        self._watching, self._tabulate = watching, watching is not None
        self.seen = Interceptor(self, backward)
        ending = "ended"
        with self.launcher.prepared(self._script), contextlib.ExitStack() as self._training:
            try:
                with self.seen.installed():
                    self.launcher.launch(self._script)
            except SystemExit as error:
                ending = f"exited with {error.code!r}" if error.code else "exited"
            except BaseException:
                if not self._stopped:  # its own clean-up may fail over having been stopped
                    raise
            if self._problem or not (self._stopped or self.may_end):
                raise self._problem or CaseError(self._too_short(ending))

    def _too_short(self, ending: str) -> str:
        done, wanted = len(self.losses), self._script.steps
        if done:
            return (
                f"The script {ending} after {done} of {wanted} optimizer steps. Let it train for "
                f"longer, or record it with --steps {done}."
            )
        if "with" in ending:
            return f"The script {ending} before its first optimizer step. Check its arguments."
        made = "its optimizer never stepped" if self.seen.optimizers else "it made no optimizer"
        return f"The script {ending}, and {made}. Give it the arguments to train. {_HOW_IT_SEES}"

    def stop(self, problem: CaseError | None = None) -> None:
        self._problem, self._stopped = self._problem or problem, True
        raise Stop

    def entering(self, model: Any) -> None:
        if self._stopped:  # the script caught it
            self.stop()
        if not self.seen.flow.training:
            self._begin(model)

    def _begin(self, model: Any) -> None:
        self.seen.flow.training = True
        self._training.enter_context(reads.noted(None))  # what it reads from now on is data
        self.seen.default_dtype = torch.get_default_dtype()
        switches.apply(self._settings)  # the caller's word is the last
        self.environment = environment.settings()
        with tensors.unobserved(), torch.no_grad():
            trained = [p for optimizer in self.seen.optimizers for p in parameters_of(optimizer)]
            found = variables.models(model, trained, self.launcher.loader.owns)
            self.contents = ModelContents(found, None)
            self.case = dataclasses.replace(self.case, model=found.get("", self.case.model))
            self._prepare_weights()
        if not self._script.steps:
            self.stop()
        self._training.enter_context(self._watching or contextlib.nullcontext())
        self._training.enter_context(self.seen.hear_of_steps())
        self.started()

    def _prepare_weights(self) -> None:
        live = self.state()
        self.private = {id(t) for name, t in live.items() if name.kind is not Kind.CONSTANT}
        for name, tensor in live.items():
            self.seen.flow.derive(tensor)
            values = self._given(name)
            self.differing += self.start_from({name: values}, live) if values is not None else []
        if self.keeps_start:
            self.start.add(tensors.dense(live))
        moments = (v for o in self.seen.optimizers for s in o.state.values() for v in s.values())
        resumed = [v for v in moments if isinstance(v, torch.Tensor) and v.dim()]
        self.resumed = any(map(torch.any, resumed))
        for change in self._changes:
            super().convert(change)
            for tensor in resumed:
                sharded.assign(tensor, sharded.changed(tensor, change))

    def data(self, tensor: torch.Tensor, replaceable: bool) -> torch.Tensor:
        version = 0 if tensor.is_inference() else tensor._version
        known = self._taken.get(id(tensor))
        if known and known[1] == version:
            return known[2]
        if self._pieces >= MAX_DATA or type(tensor) is not torch.Tensor:
            return tensor
        name, used = step_table.batch_id(len(self.losses) + 1, self._pieces), tensor
        self._pieces += 1
        with tensors.unobserved():
            values = self._given(name)
            if values is not None and not tensors.equal_bits(values, tensor):
                self.differing.append(name)
                if replaceable and values.shape == tensor.shape:
                    used = tensors.with_strides(values, tensor)
            if self.keeps_start:
                self.start.add({name: used})
            for change in self._changes if replaceable else ():
                used = change(used)
        self._taken[id(tensor)] = tensor, version, used
        return used

    def backward(self, losses: Sequence[torch.Tensor]) -> None:
        self.differentiating(losses)
        with tensors.unobserved():
            for loss in losses:
                wide = torch.promote_types(loss.dtype, torch.float32)
                self._loss = self._loss + sharded.whole(loss.detach()).sum(dtype=wide)
        self._taken.clear()
        self._backwards += 1
        if self._backwards > MAX_BACKWARDS:
            message = (
                f"The script made {MAX_BACKWARDS:,} backward passes without an optimizer step. A "
                f"GradScaler may be skipping every step. {_HOW_IT_SEES}"
            )
            self.stop(CaseError(message))

    def gradients(self, optimizer: torch.optim.Optimizer) -> None:
        self.entering(None)
        with tensors.unobserved():
            rates = [float(g.get("lr") or 0) for g in optimizer.param_groups for _ in g["params"]]
            # Over the parameters, so that their grouping does not count.
            self._rate = rates[0] if len(set(rates)) == 1 else float(np.mean(sorted(rates) or 0))
            found = {id(p): p.grad for p in parameters_of(optimizer) if p.grad is not None}
            if not self.losses:
                named = self.contents.parameters().items()
                own = {
                    TensorId(Kind.PARAM_GRAD, n): found[id(p)] for n, p in named if id(p) in found
                }
                self.results.add(tensors.dense(own))
            self._gradients = self._sketch(list(found.values()))

    def step_loss(self) -> torch.Tensor:
        """The sum of all that was differentiated since the last step."""
        with tensors.unobserved():
            return torch.as_tensor(self._loss, device="cpu").detach().clone()

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        with tensors.unobserved():
            self.losses.append(loss := self.step_loss())
            self.rates.append(self._rate)
            if self._tabulate:
                weights = self._sketch(parameters_of(optimizer))
                self.table.append(step_table.row(float(loss), self._gradients, self._rate, weights))
            self._loss, self._pieces, self._backwards = 0.0, 0, 0
            self._taken.clear()
            if len(self.losses) < self._script.steps:
                return
            self._finish()
        self.stop()

    def _sketch(self, group: list[torch.Tensor]) -> np.ndarray:
        total = np.zeros(step_table.WIDTH)
        for tensor in group if self._tabulate else ():
            for dense in tensors.dense({LOSS: tensor}).values():
                folded = trace_arrays.read(dense, hashed=False).sketch
                total += folded.reshape(-1, step_table.WIDTH).sum(axis=0)
        return total

    def _finish(self) -> None:
        wrappers.reshard(self.contents.modules().values())
        weights = {n: t for n, t in self.state().items() if n.kind is not Kind.CONSTANT}
        self.results.add(tensors.dense(weights))
        wide = max((loss.dtype for loss in self.losses), key=lambda dtype: dtype.itemsize)
        self.results.add({LOSS: torch.stack([loss.to(wide) for loss in self.losses])})
        self.results.add({LR: torch.tensor(self.rates, dtype=torch.float64, device="cpu")})
