"""How much rounding each tensor of one record carries, and whether its witness can be believed."""

from __future__ import annotations

import functools
import math
import statistics
from typing import NamedTuple

from reprodb import environments
from reprodb.schema import dtypes, sketch
from reprodb.schema.records import FEW_ELEMENTS, Fingerprint, Measurement, Record
from reprodb.verdict import difference

# Tolerances on the norm of the difference, for a tensor that has no usable witness.
_FALLBACK = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# Flipping the last bit of half the numbers is about three times the error of rounding them.
_JITTER_PER_ROUNDING = 3
# A gap to the witness this many times the jitter's effect is not rounding.
_JITTERS_TO_DISTRUST = 10
# The most that a ReLU or pooling tie was seen to move a gradient, as a fraction of its scale.
TIE_EFFECT = 5e-2


class Noise(NamedTuple):
    scale: float  # the norm that errors are a fraction of
    floor: float  # the distance to expect between this tensor and the truth
    measured: float  # the same, without the least that its dtype and scale imply
    peak: float  # the same for the worst element
    witnessed: bool
    far: bool  # from its witness, by more than rounding explains


def fallback_tolerance(dtype: str) -> float:
    return _FALLBACK.get(dtypes.real(dtype), 0.1)  # float8


def coarser(one: str, other: str) -> str:
    return min(one, other, key=dtypes.mantissa_bits)


class NoiseModel:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.facts = record.measurement or Measurement()
        self.precision = self.facts.precision
        if self.precision == "float32" and environments.may_use_tf32(record.environment):
            self.precision = "float16"  # TF32 keeps as many bits
        sizes = [
            f.norm / math.sqrt(f.numel)
            for name, f in record.tensors.items()
            if name.startswith("grad.") and f.norm
        ]
        self._median_gradient = statistics.median(sizes) if sizes else 0.0

    def on_trajectory(self, name: str) -> bool:
        """Whether a tensor comes from many training steps, over which rounding compounds."""
        return self.record.rules.steps > 1 and not name.startswith(("output", "grad."))

    def tie_effect(self, name: str, scale: float) -> float:
        """How far ties may have moved a gradient. In 16 bits there are many, and they add up."""
        free, tied = (self.record.array(kind, name) for kind in ("witness", "tied"))
        apart = difference.subtract(free, tied)
        return max(TIE_EFFECT * scale, 0.0 if apart is None else 2 * sketch.norm(apart))

    def of(self, name: str, fingerprint: Fingerprint) -> Noise:
        # A gradient that is truly zero is all rounding, so it borrows its neighbours' scale.
        typical = self._median_gradient if name.startswith("grad.") else 0.0
        scale = max(fingerprint.norm or 0.0, typical * math.sqrt(fingerprint.numel))
        # One rounding, at least. A witness rounds to float8 where the model does, so not that.
        rounding = min(dtypes.epsilon(fingerprint.dtype), dtypes.epsilon("bfloat16")) / 2
        # A few numbers can all be lucky at once, so their jitter counts in full.
        share = 1 if fingerprint.numel <= FEW_ELEMENTS else 1 / _JITTER_PER_ROUNDING
        jitter = fingerprint.jitter or 0.0
        measured, peak, far = share * jitter, share * fingerprint.jitter_peak, False
        if fingerprint.floor is not None:
            healthy = fallback_tolerance(coarser(self.precision, fingerprint.dtype)) * scale
            if self.facts.ties_unseen and name.startswith("grad."):
                healthy = max(healthy, self.tie_effect(name, scale))
            far = fingerprint.floor > max(healthy, _JITTERS_TO_DISTRUST * jitter)
            far = far and not self.on_trajectory(name)
            if not far:
                measured, peak = max(measured, fingerprint.floor), max(peak, fingerprint.peak)
        peak = max(peak, rounding * max(fingerprint.absmax, typical))
        floor = max(measured, rounding * scale)
        return Noise(scale, floor, measured, peak, fingerprint.floor is not None, far)

    @functools.cached_property
    def unsettled(self) -> list[str]:
        """Tensors in which float64's own rounding grows past float32's."""
        return [
            name
            for name, f in self.record.tensors.items()
            if f.wobble and f.wobble > dtypes.epsilon("float32") * self.of(name, f).scale > 0
        ]

    @functools.cached_property
    def adrift(self) -> frozenset[str]:
        """Those of them that a steady loss curve shows to be of no consequence."""
        steady = "loss" not in self.unsettled
        return frozenset(name for name in self.unsettled if steady and self.on_trajectory(name))

    def far_tensors(self) -> list[str]:
        floats = ((n, f) for n, f in self.record.tensors.items() if dtypes.is_float(f.dtype))
        return [name for name, fingerprint in floats if self.of(name, fingerprint).far]


def digits(fingerprint: Fingerprint) -> float | None:
    """The decimal digits in which a float tensor agrees with its witness."""
    if fingerprint.floor is None or not dtypes.is_float(fingerprint.dtype):
        return None
    best = -math.log10(dtypes.epsilon(fingerprint.dtype) / 2)
    if not fingerprint.floor or not fingerprint.norm:
        return 0.0 if fingerprint.floor else round(best, 1)
    return round(
        max(0.0, min(best, math.log10(fingerprint.norm) - math.log10(fingerprint.floor))), 1
    )
