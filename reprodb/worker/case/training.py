"""The loop of a training case."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from reprodb.schema.tensor_ids import LOSS, Kind, TensorId
from reprodb.worker.case.build import FunctionBuild

Results = Mapping[TensorId, torch.Tensor]


class Training:
    def __init__(self, built: FunctionBuild, one_pass: Callable[[float], Results]) -> None:
        """`one_pass` runs forward, and then backward from this share of the loss."""
        self._built, self._one_pass, case = built, one_pass, built.case
        self._parameters = [p for p in built.contents.parameters().values() if p.requires_grad]
        made = hasattr(case.optimizer, "step") and not isinstance(case.optimizer, type)
        self.optimizer: Any = case.optimizer if made else case.optimizer(self._parameters)
        scheduler = case.scheduler
        self.scheduler: Any = scheduler(self.optimizer) if callable(scheduler) else scheduler
        # The first batch's outputs, and the first step's gradients as the optimizer gets them.
        self.first: dict[TensorId, torch.Tensor] = {}

    def step(self, index: int) -> torch.Tensor:
        if isinstance(self.optimizer, torch.optim.LBFGS):
            loss: torch.Tensor = self.optimizer.step(lambda: self._gradients(index))
        else:
            loss = self._gradients(index)
            self.optimizer.step()
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.scheduler is not None:
            self.scheduler.step()
        return loss.detach()

    def _gradients(self, index: int) -> torch.Tensor:
        """Returns the mean loss of the step's batches."""
        built, count, losses = self._built, self._built.case.accumulate, []
        kept: dict[TensorId, torch.Tensor] = {}
        for leaf in (*self._parameters, *built.inputs().values()):
            leaf.grad = None
        for part in range(count):
            with built.on_batch(index * count + part):
                results = self._one_pass(1 / count)
            losses.append(results[LOSS].detach())
            if self.first:
                continue
            for name, tensor in results.items():
                if name.kind in (Kind.PARAM_GRAD, Kind.UNNAMED_GRAD):
                    kept[name] = tensor
                elif part == 0:
                    kept[name] = tensor.detach().clone()
        if built.case.clip is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, built.case.clip)
        self.first.update((name, tensor.detach().clone()) for name, tensor in kept.items())
        return losses[0] if count == 1 else torch.stack(losses).mean()
