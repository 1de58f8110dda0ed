"""For the `train` probe: how far a training case's final loss moves by rounding alone."""

from __future__ import annotations

from reprodb.schema.tensor_ids import LOSS
from reprodb.worker.case.function import FunctionCase
from reprodb.worker.witness import runs as witnessing


def jittered_losses(loaded: FunctionCase, runs: int) -> list[float]:
    """The final loss after last-bit changes to the start, such as another machine would make."""
    observer = witnessing.observed(loaded)
    return [witnessing.jittered(loaded, observer, n)[LOSS][-1].item() for n in range(runs)]
