"""One call's error against float64, and how much of it the call's conditioning excuses."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterator

import torch

from reprodb.schema import dtypes
from reprodb.verdict import bounds, thresholds
from reprodb.worker import tensors
from reprodb.worker.probes.operators.accuracy import errors_by_piece, worst_error
from reprodb.worker.probes.operators.second_calls import Rerun
from reprodb.worker.witness import promotion
from reprodb.worker.witness.call import is_real


class Unaudited(Exception):
    """With the reason."""


def is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in promotion.WIDER and not value.is_meta


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def rounds(value: Any) -> bool:
    return is_narrow(value) and is_dense(value) and value.numel() > 0


def _mover(precision: str, trial: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """By as much as rounding can. Every second trial goes the other way, to cross any step."""
    generator = torch.Generator().manual_seed(trial // 2)
    share = (-1) ** trial * dtypes.epsilon(precision) / 2

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not (is_real(tensor) or tensor.is_complex()):
            return tensor
        signs = torch.randint(2, tensor.shape, generator=generator, device="cpu") * 2 - 1
        return tensors.with_strides(tensor * (1 + signs.to(tensor) * share), tensor)

    return moved


def _errors(results: list[Any], exact: list[Any], wanted: list[int]) -> list[float]:
    return [worst_error(results[at], exact[at]) for at in wanted]


@contextlib.contextmanager
def _nan_for_unwritten() -> Iterator[None]:
    """Deterministic mode fills new memory with NaN. Its public switch imports the compiler."""
    before = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(before, warn_only=warns)


def measure(rerun: Rerun, results: list[Any], precision: str) -> tuple[float, float]:
    """The error of the result that fares worst, and the most that is allowed it."""
    for device in rerun.places:
        with contextlib.suppress(Exception):
            exact = rerun.wide(device)
            break
    else:
        raise Unaudited("it does not run in float64")
    # Statistics and gradients that were not asked for depend on the kernel.
    pairs = enumerate(zip(results, exact) if len(results) == len(exact) else ())
    wanted = [at for at, (t, wide) in pairs if rounds(t) and t.shape == getattr(wide, "shape", 0)]
    if not wanted:
        raise Unaudited("it returns other tensors in float64")
    hidden, error = rerun.hidden_rounding(results), max(_errors(results, exact, wanted))
    allowed = bounds.operator_allowance(precision, hidden)
    if not bounds.operator_is_off(error, allowed):
        return error, allowed
    with _nan_for_unwritten():  # a result may be written only in part, as the table of ctc_loss is
        first, exact = exact, rerun.wide(device)
    if max(_errors(first, exact, wanted)) > allowed:
        raise Unaudited("it gives another result at each call, in float64 too")
    if rerun.may_be_hooked:
        again, twice = ([_widened(t, device) for t in rerun.native()] for _ in range(2))
        alike = max(_errors(twice, again, wanted)) <= allowed
        if alike and max(_errors(results, again, wanted)) > allowed:
            raise Unaudited("its forward alone gives another result, as under a hook")

    def pieces(values: list[Any]) -> torch.Tensor:
        size = thresholds.CONDITIONED_TOGETHER
        each = (errors_by_piece(values[at], exact[at], results[at].dtype, size) for at in wanted)
        return torch.cat([found.cpu() for found in each])

    errors = pieces(results)
    moves = torch.full_like(errors, hidden)
    for trial in range(thresholds.CONDITIONING_RUNS):
        if not bounds.operator_is_off(*_worst(errors, moves, precision)):
            break
        with contextlib.suppress(Exception), _nan_for_unwritten():  # it may refuse such inputs
            moved = rerun.wide(device, _mover(precision, trial))
            for at in wanted:  # an input may have left the operator's domain
                moved[at] = moved[at].where(moved[at].isfinite(), exact[at])
            moves = moves.maximum(pieces(moved))
    return _worst(errors, moves, precision)


def _worst(errors: torch.Tensor, moves: torch.Tensor, precision: str) -> tuple[float, float]:
    """The error and allowance of the piece that is off by most, or else of the largest error."""
    allowed = [bounds.operator_allowance(precision, move) for move in moves.tolist()]
    pairs: list[tuple[float, float]] = list(zip(errors.tolist(), allowed))
    off = [pair for pair in pairs if bounds.operator_is_off(*pair)]
    return max(off, key=lambda pair: pair[0] / pair[1]) if off else max(pairs)


def _widened(value: Any, device: torch.device | None) -> Any:
    return promotion.widened(value, device) if rounds(value) else value
