"""The batches of a training case. The first stands for its inputs, as a probe sees them."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from typing import Any, NamedTuple

from reprodb.case import Case
from reprodb.errors import CaseError


class Sample(NamedTuple):
    inputs: Any
    target: Any = None


class WithTarget:
    """A loss of the output and a target, as one of the output alone."""

    def __init__(self, function: Any, target: Any) -> None:
        self.function, self.target = function, target

    def __call__(self, output: Any) -> Any:
        return self.function(output, self.target)


def unpacked(case: Case) -> tuple[Case, list[Sample]]:
    """The case on its first batch, and the later ones."""
    if case.batches is None:
        return case, []
    batches = list(itertools.islice(case.batches, case.steps * case.accumulate))
    if not batches:
        raise CaseError('"batches" is empty. Make it inside the case, which is built many times.')
    if not _takes_a_target(case.loss):
        return dataclasses.replace(case, inputs=batches[0]), [Sample(b) for b in batches[1:]]
    if not all(isinstance(batch, (tuple, list)) and len(batch) == 2 for batch in batches):
        raise CaseError('The loss takes a target, so each of "batches" must be (inputs, target).')
    first, *later = (Sample(*batch) for batch in batches)
    loss = WithTarget(case.loss, first.target)
    return dataclasses.replace(case, inputs=first.inputs, loss=loss), later


def _takes_a_target(loss: Any) -> bool:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in, such as torch.sum
        pass
    return False
