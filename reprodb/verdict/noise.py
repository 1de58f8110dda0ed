"""How much rounding each tensor of one record carries, and whether its witness can be believed."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from reprodb import environments
from reprodb.schema import dtypes
from reprodb.schema.records import Fingerprint, Measurement, Record
from reprodb.schema.tensor_ids import LOSS, TensorId
from reprodb.verdict import bounds, difference, thresholds

FLOAT32 = dtypes.epsilon("float32")


class Noise(NamedTuple):
    scale: float  # the norm that errors are a fraction of
    floor: float  # the distance to expect between this tensor and the truth
    measured: float  # the same, without the least that its dtype and scale imply
    peak: float  # the same for the worst element
    witnessed: bool
    far: bool  # from its witness, by more than rounding explains


def to_float32(*used: str) -> float:
    """What a floor would be multiplied by if these dtypes were float32 at the narrowest."""
    return min(1.0, FLOAT32 / dtypes.epsilon(dtypes.coarsest(*used)))


class NoiseModel:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.facts = record.measurement or Measurement()
        self.precision = self.facts.precision
        if self.precision == "float32" and environments.may_use_tf32(record.environment):
            self.precision = "float16"  # TF32 keeps as many bits
        self._typical_gradient = bounds.typical_gradient(record.tensors)

    def on_trajectory(self, name: TensorId) -> bool:
        """Whether a tensor comes from many training steps, over which rounding compounds."""
        return self.record.rules.steps > 1 and not name.of_one_pass

    def tie_effect(self, name: TensorId, scale: float) -> float:
        """How far ties may have moved a gradient. In 16 bits there are many, and they add up."""
        seen = difference.distance(*(self.record.array(k, name) for k in ("witness", "tied")))
        return max(thresholds.TIE_EFFECT * scale, thresholds.UNSEEN_TIES * (seen or 0.0))

    def of(self, name: TensorId, fingerprint: Fingerprint) -> Noise:
        typical = self._typical_gradient * name.is_gradient
        scale = bounds.scale(name, fingerprint, typical)
        # One rounding, at least. A witness rounds to float8 where the model does, so not that.
        rounding = min(dtypes.epsilon(fingerprint.dtype), dtypes.epsilon("bfloat16")) / 2
        few = fingerprint.numel <= thresholds.FEW_ELEMENTS
        share = 1 if few else 1 / thresholds.JITTER_PER_ROUNDING
        jitter = fingerprint.jitter or 0.0
        measured, peak, far = share * jitter, share * fingerprint.jitter_peak, False
        if fingerprint.floor is not None:
            healthy = bounds.tolerance(dtypes.coarsest(self.precision, fingerprint.dtype)) * scale
            if self.facts.ties_unseen and name.is_gradient:
                healthy = max(healthy, self.tie_effect(name, scale))
            far = fingerprint.floor > max(healthy, thresholds.FAR_JITTERS * jitter)
            far = far and not self.on_trajectory(name)
            if not far:
                measured, peak = max(measured, fingerprint.floor), max(peak, fingerprint.peak)
        peak = max(peak, rounding * max(fingerprint.absmax, typical))
        floor = max(measured, rounding * scale)
        return Noise(scale, floor, measured, peak, fingerprint.floor is not None, far)

    @functools.cached_property
    def unsettled(self) -> list[TensorId]:
        """Tensors in which float64's own rounding grows past float32's."""
        return [
            name
            for name, f in self.record.tensors.items()
            if f.wobble and f.wobble > FLOAT32 * self.of(name, f).scale > 0
        ]

    @functools.cached_property
    def adrift(self) -> frozenset[TensorId]:
        """Those of them that a steady loss curve shows to be of no consequence."""
        steady = LOSS not in self.unsettled
        return frozenset(name for name in self.unsettled if steady and self.on_trajectory(name))

    def far_tensors(self) -> list[TensorId]:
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
