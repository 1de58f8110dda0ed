"""The rule for one tensor whose bits differ. docs/verdicts.md gives each number's evidence."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reprodb import environments
from reprodb.schema import dtypes, sketch
from reprodb.schema.records import (
    CHANGED,
    ROUNDING,
    UNMASKED,
    Fingerprint,
    Record,
    Tolerance,
    same_bits,
)
from reprodb.verdict import difference
from reprodb.verdict.difference import Difference
from reprodb.verdict.noise import Noise, NoiseModel, coarser, fallback_tolerance
from reprodb.verdict.results import TensorResult

WITNESS_FLOORS = 4  # how far the witness may move, in floors scaled to float32
WITNESS_CAP = 4e-4  # and never further than this fraction of the tensor's scale
NOTICEABLE = 1e-3  # of that allowance; float64 rounding itself stays far below
SPARSE_PEAKS = 32  # the same when only a few elements moved, in peaks scaled to float32
WOBBLES = 10  # or in what jitter does to it, for a trained value that the loss ignores
FLOOR_RATIO = 10  # how many times the floor may grow or shrink
CURVE_RATIO = 1000  # the same for a loss curve, along which rounding compounds
PEAK_RATIO = 12  # and the error of the worst element
# Kernels for another layout or instruction set can be tens of times less accurate. That passes,
# with a note, while the error stays under this line and this ratio and no narrower dtype appears.
HARMLESS_ERROR, HARMLESS_RATIO = 1e-4, 200

_FLOAT32 = dtypes.epsilon("float32")


class _Test(NamedTuple):
    rule: str
    cause: str
    error: float
    allowance: float
    estimated: bool = False

    @property
    def failed(self) -> bool:
        return not self.error <= self.allowance


class Judge:
    def __init__(self, golden: Record, actual: Record, tolerances: Sequence[Tolerance]) -> None:
        self.golden, self.actual = golden, actual
        self.old, self.new = NoiseModel(golden), NoiseModel(actual)
        self._tolerances = tolerances
        self.tied = bool(self.old.facts.ties or self.new.facts.ties)
        self.integers: set[str] = set()  # whose values differ
        self.excused: list[str] = []  # gradients that an unseen tie may have moved
        self.recast = self.old.facts.precision != self.new.facts.precision
        devices = {record.environment.get("device") for record in (golden, actual)}
        tf32 = any(environments.may_use_tf32(record.environment) for record in (golden, actual))
        self.across_tf32 = len(devices) > 1 and tf32
        self.nudged: list[str] = []  # whose witness moved by more than float64 rounding
        self.less_accurate: dict[str, float] = {}  # passed under the harmless line: the ratio

    def judge(self, name: str) -> TensorResult:
        old, new = (r.tensors.get(name) or r.unmasked.get(name) for r in (self.golden, self.actual))
        result = TensorResult(name)
        result.nan, result.inf = (
            [getattr(f, kind, 0) for f in (old, new)] for kind in ("nan", "inf")
        )
        if not old or not new or (old.dtype, old.shape) != (new.dtype, new.shape):
            return self._structure(result, old, new)
        if same_bits(old, new):
            result.nan[1], result.inf[1] = old.nan, old.inf
            return result
        apart = difference.between(
            *(difference.result(r, name) for r in (self.golden, self.actual))
        )
        if not dtypes.is_float(old.dtype):
            return self._integers(result, old, new, apart)
        scale = self.old.of(name, old).scale or self.new.of(name, new).scale or 1.0
        _describe(result, old, apart, scale)
        if old.nonfinite != new.nonfinite:
            result.detail = "NaN {} -> {}, Inf {} -> {}".format(*result.nan, *result.inf)
            if result.nan[0] == result.nan[1] and result.inf[0] == result.inf[1]:
                result.detail += ", in other places"
            return _decided(result, "exact", "nonfinite")
        tests = self._tests(name, old, new, apart)
        failed = [test for test in tests if test.failed]
        test = failed[0] if failed else max(tests, key=lambda t: t.error / (t.allowance or 1))
        result.error, result.allowance = (
            _fraction(test.error, scale),
            _fraction(test.allowance, scale),
        )
        result.error_estimated = test.estimated
        if failed and test.cause == "precision" and result.estimated:
            worse = max(old, new, key=lambda fingerprint: fingerprint.peak)
            result.worst_index = difference.index(worse, worse.peak_at) if worse.peak else None
        return _decided(result, test.rule, test.cause if failed else None)

    def _structure(
        self, result: TensorResult, old: Fingerprint | None, new: Fingerprint | None
    ) -> TensorResult:
        if not old or not new:
            result.detail = "vanished" if old else "appeared"
            if result.name.startswith(("input", "constant.")):  # as when `inplace` is switched
                return _decided(result, "exact", None)
        elif old.dtype != new.dtype:
            result.detail = f"dtype {old.dtype} -> {new.dtype}"
            return _decided(result, "exact", "structure")
        else:
            result.detail = f"shape {old.shape} -> {new.shape}"
        # An expert that loses its only token at a tie loses its gradient too.
        layout = self.old.facts.witness_layout
        followed = all(f.floor is not None for f in (old, new) if f)
        routed = self.tied and followed and result.name.startswith(("output", "grad."))
        if routed and layout and layout == self.new.facts.witness_layout:
            return _decided(result, "tie", None)
        return _decided(result, "exact", "structure")

    def _integers(
        self, result: TensorResult, old: Fingerprint, new: Fingerprint, apart: Difference | None
    ) -> TensorResult:
        values = [record.array("values", result.name) for record in (self.golden, self.actual)]
        self.integers.add(result.name)
        result.detail = "integer values differ"
        if values[0] is not None and values[1] is not None:
            where = np.flatnonzero(values[0] != values[1])
            result.detail = f"{len(where):,} of {old.numel:,} integer values differ"
            result.worst_index = difference.index(old, int(where[0]))
        # A pattern that was written for floats must not excuse token ids.
        own = next((t for t in self._tolerances if t.pattern == result.name), None)
        if own is not None and apart is not None:
            within = apart.norm <= _allowance(own, old)
            return _decided(result, "tolerance", None if within else "structure")
        agree = old.witness_sha256 and old.witness_sha256 == new.witness_sha256
        if self.tied and agree and old.floor == new.floor == 0:
            margin = max(self.old.facts.tie_margin, self.new.facts.tie_margin)
            result.detail += f" at a near-tie (margin at most {margin:.1e})"
            return _decided(result, "tie", None)
        return _decided(result, "exact", "structure")

    def _tests(
        self, name: str, old: Fingerprint, new: Fingerprint, apart: Difference | None
    ) -> list[_Test]:
        """In order: the first that fails gives the cause."""
        before, after = self.old.of(name, old), self.new.of(name, new)
        moved, estimated = (apart.norm, apart.estimated) if apart else (math.inf, True)
        witness = self._witness_test(name, old, before)
        noticeable = witness is not None and witness.error > witness.allowance * NOTICEABLE
        if noticeable and name not in self.old.adrift:
            self.nudged.append(name)
        if witness is None:
            blame = "precision" if self.recast else "math"
        else:
            blame = "math" if witness.failed else "precision"
        plain = name.removesuffix(UNMASKED)
        for own in self._tolerances:
            if own.matches(plain):
                return [_Test("tolerance", blame, moved, _allowance(own, old), estimated)]
        if witness is not None and self.old.on_trajectory(name):
            return [
                witness,
                *(self._curve_tests(old, new, before, after) if name == "loss" else ()),
            ]
        if witness is None or not (before.witnessed and after.witnessed) or before.far:
            precision = coarser(self.old.precision, old.dtype)
            if self.across_tf32:
                precision = coarser(precision, self.new.precision)
            allowance = max(
                fallback_tolerance(precision) * before.scale, FLOOR_RATIO * before.floor
            )
            fallback = _Test("dtype", blame, moved, allowance, estimated)
            # Two witnesses that are each believed by their own run can still be compared.
            return [witness, fallback] if witness and not (before.far or after.far) else [fallback]
        if after.far:  # a faulty kernel, or a witness that lost its way: the native results tell
            allowance = max(3 * before.floor, fallback_tolerance(old.dtype) * before.scale / 10)
            return [_Test("floor", blame, moved, allowance, estimated)]
        return [witness, *self._precision_tests(name, old, new, before, after)]

    def _curve_tests(
        self, old: Fingerprint, new: Fingerprint, before: Noise, after: Noise
    ) -> list[_Test]:
        """A cast or a faulty kernel in the optimizer, which the first step does not show."""
        ratio = FLOOR_RATIO if self.recast else CURVE_RATIO
        least = fallback_tolerance("float16") if self.across_tf32 else HARMLESS_ERROR
        sides = ((new, before), (old, after)) if self.recast else ((new, before),)
        return [
            _Test(
                "floor", "precision", f.floor or 0.0, max(ratio * noise.floor, least * before.scale)
            )
            for f, noise in sides
            if noise.witnessed
        ]

    def _witness_test(self, name: str, old: Fingerprint, noise: Noise) -> _Test | None:
        """Did the function change? Rounding barely moves a float64 result."""
        free = [record.array("witness", name) for record in (self.golden, self.actual)]
        apart = difference.subtract(*free)
        if apart is None:
            return None
        if self.tied:  # an exact tie can fall either way in float64 too
            tied = [record.array("tied", name) for record in (self.golden, self.actual)]
            other = difference.subtract(
                *(f if t is None else t for f, t in zip(free, tied, strict=True))
            )
            if other is not None:
                apart = min(apart, other, key=sketch.norm)
        allowance = self.witness_allowance(old, noise)
        if sketch.is_sparse(apart, old.numel):
            peak = max(noise.peak * self._to_float32(old), _FLOAT32 * old.absmax)
            allowance = min(allowance, SPARSE_PEAKS * peak)
        if name in self.old.adrift:
            allowance = max(allowance, WOBBLES * old.wobble)
        return _Test("witness", "math", sketch.norm(apart), allowance, old.numel > sketch.SIZE)

    def _to_float32(self, old: Fingerprint) -> float:
        return min(1.0, _FLOAT32 / dtypes.epsilon(coarser(self.old.precision, old.dtype)))

    def witness_allowance(self, old: Fingerprint, noise: Noise) -> float:
        floor = max(noise.measured * self._to_float32(old), _FLOAT32 * (old.norm or 0.0))
        allowance = min(WITNESS_FLOORS * floor, WITNESS_CAP * noise.scale)
        # Where the native result is exactly zero, float64 may still leave a trace.
        return max(allowance, 1e-12 * (noise.scale or math.sqrt(old.numel)))

    def _precision_tests(
        self, name: str, old: Fingerprint, new: Fingerprint, before: Noise, after: Noise
    ) -> list[_Test]:
        """Is the same function computed markedly worse, or better?"""
        tests = []
        largest = max(old.absmax, before.scale / math.sqrt(old.numel))
        for measured, expected in ((new, before), (old, after)):
            for rule, error, noise, ratio, scale in (
                ("floor", measured.floor or 0.0, expected.floor, FLOOR_RATIO, before.scale),
                ("peak", measured.peak, expected.peak, PEAK_RATIO, largest),
            ):
                allowance = ratio * noise
                if self.across_tf32:
                    allowance = max(allowance, fallback_tolerance("float16") * scale)
                elif not self.recast:
                    lenient = min(HARMLESS_RATIO * noise, HARMLESS_ERROR * scale)
                    if rule == "floor" and allowance < error <= lenient:
                        self.less_accurate[name] = (new.floor or 0.0) / (old.floor or before.floor)
                    allowance = max(allowance, lenient * ratio / FLOOR_RATIO)
                tests.append(_Test(rule, "precision", error, allowance))
        unseen = [side for side in (self.old, self.new) if side.facts.ties_unseen]
        if unseen and name.startswith("grad.") and not self.recast and any(t.failed for t in tests):
            error = max(old.floor or 0.0, new.floor or 0.0)
            allowance = max(side.tie_effect(name, before.scale) for side in unseen)
            if error <= allowance:
                self.excused.append(name)
                return [_Test("floor", "precision", error, allowance)]
        return tests


def _allowance(tolerance: Tolerance, golden: Fingerprint) -> float:
    return tolerance.rtol * (golden.norm or 0.0) + tolerance.atol * math.sqrt(golden.numel)


def _fraction(value: float, scale: float) -> float:
    return min(value / scale, sys.float_info.max)


def _decided(result: TensorResult, rule: str, cause: str | None) -> TensorResult:
    result.verdict, result.rule, result.cause = CHANGED if cause else ROUNDING, rule, cause
    return result


def _describe(
    result: TensorResult, old: Fingerprint, apart: Difference | None, scale: float
) -> None:
    if apart is None:
        result.detail = "no values or sketch to compare"
        return
    result.difference, result.estimated = _fraction(apart.norm, scale), apart.estimated
    result.worst_values = apart.worst_values
    if apart.worst_at is not None:
        result.worst_index = difference.index(old, apart.worst_at)
    if apart.worst_values:
        before, after = apart.worst_values
        spacing = difference.ulp(old.dtype, max(abs(before), abs(after)))
        result.ulps = _fraction(abs(after - before), spacing)
    elif apart.estimated:  # of a typical element, or of the few that moved
        root = math.sqrt(old.numel)
        moved = apart.norm / (root if apart.worst_at is None else 1)
        result.ulps = _fraction(moved, difference.ulp(old.dtype, scale / root))
    else:
        result.ulps = 0.0
