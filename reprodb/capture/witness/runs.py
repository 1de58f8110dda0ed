"""The runs that follow a watched one: the float64 witness, and the case with a bit of jitter."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Callable, Iterator

import numpy as np
import torch

from reprodb import dtypes, sketch
from reprodb.capture import tensors
from reprodb.capture.draining import Sink
from reprodb.capture.instance import Instance
from reprodb.capture.subject import Subject
from reprodb.capture.tracing import Tracer
from reprodb.capture.witness import promotion
from reprodb.capture.witness.call import is_real
from reprodb.capture.witness.modes import Follower, Observer
from reprodb.capture.witness.ties import Adopter

_PATTERN_SIZE = 65521  # a prime, so that the pattern does not line up with a tensor's rows


@contextlib.contextmanager
def in_float64(
    instance: Instance, follower: Follower, device: torch.device | None
) -> Iterator[None]:
    """For an instance whose state is already widened."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with follower.watching(), promotion.Promoter(instance.swap, device):
            yield
    finally:
        torch.set_default_dtype(default)


def witness(
    subject: Subject,
    observer: Observer,
    *,
    adopt: bool,
    device: torch.device | None,
    tracer: Tracer | None = None,
    sink: Sink | None = None,
    jitter: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> tuple[dict[str, torch.Tensor], Adopter]:
    """The results in float64, on `device` if that is not the case's own."""
    follower = Follower(observer, adopt=adopt, promote=True, device=device)
    with subject.rebuild(sink) as instance:
        instance.convert(lambda tensor: promotion.widened(tensor, device))
        if jitter:
            instance.convert(jitter)
        watching = in_float64(instance, follower, device)
        rerun = functools.partial(tracer.run, subject) if tracer else subject.rerun
        results = rerun(instance, watching, promotion.backward)
    return results, follower.adopter


def jittered(
    subject: Subject, observer: Observer, trial: int, sink: Sink | None = None
) -> dict[str, torch.Tensor]:
    """The native results after flipping the last bit of half the weights and inputs.

    How far they move is what rounding can do to them, measured without trusting a witness.
    """
    with subject.rebuild(sink) as instance:
        instance.convert(jitterer(observer.precision, trial))
        return subject.rerun(instance, Follower(observer, adopt=True, promote=False).watching())


@functools.lru_cache(maxsize=4)
def _pattern(trial: int) -> np.ndarray:
    return np.asarray(sketch.stream(f"reprodb jitter {trial}", _PATTERN_SIZE) & 1)


def jitterer(precision: str, trial: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Each tensor gets its own flips, or a model and its copy would still cancel exactly."""
    starts = itertools.count(0, 257)
    return lambda tensor: _jitter(tensor, precision, trial, next(starts))


def _jitter(tensor: torch.Tensor, precision: str, trial: int, offset: int) -> torch.Tensor:
    if tensor.is_complex() and tensor.layout == torch.strided:
        parts = torch.view_as_real(tensor.resolve_conj())
        return torch.view_as_complex(_jitter(parts, precision, trial, offset))
    if not is_real(tensor):
        return tensor
    values = tensors.flat(tensor).clone()
    bits = values.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    shift = max(
        0, dtypes.mantissa_bits(tensors.dtype_name(tensor)) - dtypes.mantissa_bits(precision)
    )
    size = min(len(values), 4 * _PATTERN_SIZE)
    flips = torch.from_numpy(np.resize(np.roll(_pattern(trial), offset), size)).to(bits) << shift
    flips[:1] = (1 - trial % 2) << shift  # so that a lone number moves too
    for start in range(0, len(values), size or 1):
        block = values[start : start + size]
        # Whole numbers stay: they are masks, counts and infinities.
        bits[start : start + size] ^= flips[: len(block)] * (block.frac().abs() > 0)
    shaped = values.view(tensor.shape)
    return shaped if tensor.is_contiguous() else tensors.with_strides(shaped, tensor)
