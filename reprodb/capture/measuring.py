"""Everything in a record beyond its hashes: statistics, witness, noise and repeatability."""

from __future__ import annotations

import contextlib
import time
from typing import Collection, Mapping

import numpy as np
import torch

from reprodb import dtypes, sketch
from reprodb.capture import keeping, statistics, tensors
from reprodb.capture.subject import Subject
from reprodb.capture.trace import Trace
from reprodb.capture.witness import runs
from reprodb.capture.witness.call import is_real
from reprodb.capture.witness.modes import Observer
from reprodb.records import FEW_ELEMENTS, UNMASKED, Fingerprint, Measurement, Record, digest

_JITTER_TRIALS, _SCALAR_JITTER_TRIALS, _SMALL_CASE = 2, 6, 10**6
# A race may show in one run of several, so a quick case is repeated more often.
_MAX_REPEATS, _REPEAT_SECONDS = 8, 0.25
_MASK_BELOW, _VALUES_WITHIN = -8192, 1024


def describe(fingerprint: Fingerprint, tensor: torch.Tensor) -> np.ndarray:
    """Fill in a fingerprint's statistics, and return the sketch."""
    summary = statistics.summarise(tensor)
    fingerprint.norm, fingerprint.absmax = summary.norm, summary.absmax
    fingerprint.nan, fingerprint.inf = summary.nan, summary.inf
    fingerprint.nonfinite = summary.nonfinite
    return summary.sketch


class Measurer:
    """Completes a subject's record step by step, since a check may stop early."""

    def __init__(self, subject: Subject, record: Record) -> None:
        self.subject = subject
        self.record = record
        self.facts = record.measurement = Measurement()
        self.trace = Trace()
        self._observer: Observer | None = None
        self._observed: Mapping[str, torch.Tensor] = subject.results
        self._masks = {
            name: mask
            for name, tensor in subject.results.items()
            if name.startswith("output") and (mask := _mask(tensor)) is not None
        }
        self._native = self._with_unmasked(subject.results)
        extra = {name + UNMASKED: self._native[name + UNMASKED] for name in self._masks}
        record.unmasked = tensors.hashed(extra)
        self._fingerprints = {**record.tensors, **record.unmasked}
        self._sketches = {
            name: describe(fingerprint, self._native[name])
            for name, fingerprint in self._fingerprints.items()
        }
        self._state_sketches: dict[str, np.ndarray] = {}
        floats = [f.dtype for f in record.tensors.values() if dtypes.is_float(f.dtype)]
        wide = [dtypes.real(name) for name in floats if dtypes.mantissa_bits(name) > 3]
        self.facts.precision = min(wide, key=dtypes.mantissa_bits, default="float64")
        record.arrays.update(keeping.decisions(subject.case, subject.results))

    def _with_unmasked(self, results: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        found = dict(results)
        for name, mask in self._masks.items():
            if name in results and results[name].shape == mask.shape:
                tensor = results[name]
                found[name + UNMASKED] = tensor.masked_fill(mask.to(tensor.device), 0)
        return found

    def witness(self) -> None:
        """Watch a native run, then follow it in float64: on the device, else on the CPU."""
        try:
            observer = self._observe()
        except Exception as error:
            self.facts.witness_problem = f"its operators cannot be watched ({_brief(error)})"
            return
        if observer.precision == "float64":
            return
        own = self.subject.device.type
        for device in [None] if own == "cpu" else [None, torch.device("cpu")]:
            try:
                if (device or self.subject.device).type == "cpu":
                    _require_memory(self.subject)
                self._witness_on(observer, device)
            except Exception as error:
                self._forget_witness()
                self.facts.witness_problem = f"float64 failed on {device or own} ({_brief(error)})"
            else:
                self.facts.witness = device.type if device else own
                return

    def _observe(self) -> Observer:
        observer = Observer()
        with self.subject.rebuild() as instance:
            results = self.trace.native().run(self.subject, instance, observer.watching())
        if self.subject.matches(results):
            self.facts.repeats = True
        else:  # watching can change the bits, as it does under torch.compile
            self._observed = results
        self._observer = observer
        self.facts.precision, self.facts.has_kinks = observer.precision, observer.has_kinks
        self.facts.draws, self.facts.dropout = observer.draws.digest, observer.draws.dropout
        self.facts.unstable = sorted(self.subject.unstable)
        if observer.draws.digest:
            self.record.arrays["draws/"] = observer.draws.sketch
        return observer

    def _witness_on(self, observer: Observer, device: torch.device | None) -> None:
        # Adopting comes first: if it finds no tie, that run was the free witness too.
        results, adopter = runs.witness(
            self.subject, observer, adopt=True, device=device, tracer=self.trace.witness()
        )
        results = self._with_unmasked(results)
        self._measure_floors(results)
        self.facts.ties, self.facts.tie_margin = adopter.count, adopter.margin
        if adopter.count:
            self._keep_witness("tied", results)
            del results
            results, _ = runs.witness(
                self.subject, observer, adopt=False, device=device, tracer=self.trace.witness()
            )
            results = self._with_unmasked(results)
            self._measure_floors(
                results
            )  # of those that adopting made NaN, as sqrt's gradient at 0
        self._keep_witness("witness", results)
        own = [n for n in results if n.startswith(("output", "grad.")) and UNMASKED not in n]
        self.facts.witness_layout = digest({n: list(results[n].shape) for n in own})[:16]

    def _measure_floors(self, witness: Mapping[str, torch.Tensor]) -> None:
        for name, fingerprint in self._fingerprints.items():
            native, other = self._native[name], witness.get(name)
            if fingerprint.floor is not None or other is None or not _comparable(native, other):
                continue
            if not dtypes.is_float(fingerprint.dtype):
                differing = tensors.to_numpy(native) != tensors.to_numpy(other)
                fingerprint.floor = float(np.count_nonzero(differing))
                continue
            distance = statistics.distance(native, other)
            if not distance.unmatched:
                fingerprint.floor, fingerprint.peak, fingerprint.peak_at = distance[:3]

    def _keep_witness(self, kind: str, witness: Mapping[str, torch.Tensor]) -> None:
        for name, fingerprint in self._fingerprints.items():
            if name not in witness:
                continue
            if not dtypes.is_float(fingerprint.dtype):
                fingerprint.witness_sha256 = tensors.sha256(witness[name])[:16]
                continue
            self.record.arrays[f"{kind}/{name}"] = statistics.summarise(witness[name]).sketch
        if self.record.rules.steps > sketch.SIZE and kind == "witness":
            self.record.arrays["curve/loss"] = tensors.to_numpy(witness["loss"])

    def _forget_witness(self) -> None:
        self.trace.forget_witness()
        for name, fingerprint in self._fingerprints.items():
            fingerprint.floor, fingerprint.witness_sha256 = None, ""
            for kind in ("witness", "tied"):
                self.record.arrays.pop(f"{kind}/{name}", None)

    def jitter(self) -> None:
        if self._observer is None:
            return
        baseline = self._with_unmasked(self._observed)
        sizes = [f.numel for f in self.record.tensors.values() if dtypes.is_float(f.dtype)]
        small = sum(sizes) + sum(f.numel for f in self.record.state.values()) < _SMALL_CASE
        scalars = small and min(sizes, default=0) <= FEW_ELEMENTS
        for trial in range(_SCALAR_JITTER_TRIALS if scalars else _JITTER_TRIALS):
            try:
                results = self._with_unmasked(runs.jittered(self.subject, self._observer, trial))
            except Exception:  # the model may insist on its inputs, as symmetric or normalised
                return
            for name, fingerprint in self._fingerprints.items():
                pair = baseline.get(name), results.pop(name, None)
                if pair[0] is None or pair[1] is None or not _comparable(pair[0], pair[1]):
                    continue
                distance = statistics.distance(pair[0], pair[1])
                fingerprint.jitter = max(fingerprint.jitter or 0.0, distance.norm)
                fingerprint.jitter_peak = max(fingerprint.jitter_peak, distance.peak)

    def repeat(self, slow: bool) -> None:
        """Find out whether the case gives the same bits again. A `slow` one is run only once."""
        deadline = time.monotonic() + _REPEAT_SECONDS
        for _ in range(_MAX_REPEATS):
            if self.facts.repeats is False:
                break
            if self.facts.repeats and (slow or time.monotonic() > deadline):
                break
            with self.subject.rebuild() as instance:
                self.facts.repeats = self.subject.matches(self.subject.rerun(instance))
        self.facts.unstable = sorted(self.subject.unstable)

    def describe_state(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._state_sketches:
                sketched = describe(self.record.state[name], self.subject.state[name])
                self._state_sketches[name] = sketched

    def keep(self, budget: float, also: Collection[str] = ()) -> dict[str, np.ndarray]:
        """All the record's arrays: values within `budget` bytes, and sketches of the rest."""
        arrays = {**self.record.arrays, **self.trace.arrays(budget)}
        state = {name: self.subject.state[name] for name in self._state_sketches}
        sketches = sum(not keeping.is_tiny(t) for t in (*state.values(), *self._native.values()))
        room = budget - sum(a.nbytes for a in arrays.values()) - sketches * sketch.SIZE * 8
        whole_state, whole = keeping.choose(state, self._native, room)
        for name, tensor in state.items():
            if name in whole_state or f"state/{name}" in also:
                arrays[f"state/{name}"] = tensors.to_numpy(tensor)
            else:
                arrays[f"state-sketch/{name}"] = self._state_sketches[name]
        for name, tensor in self._native.items():
            if name in whole or name in also:
                arrays[f"values/{name}"] = tensors.to_numpy(tensor)
            else:
                arrays[f"sketch/{name}"] = self._sketches[name]
        return arrays


def _comparable(one: torch.Tensor, other: torch.Tensor) -> bool:
    def kind(tensor: torch.Tensor) -> object:
        floating = dtypes.is_float(tensors.dtype_name(tensor))
        return tensor.is_complex() if floating else tensor.dtype

    return one.shape == other.shape and kind(one) == kind(other)


def _mask(tensor: torch.Tensor) -> torch.Tensor | None:
    """Where an output holds stand-ins for minus infinity, which would swamp its norm."""
    if not is_real(tensor) or tensor.numel() == 0 or tensor.min() > _MASK_BELOW:
        return None
    mask: torch.Tensor = tensor <= _MASK_BELOW
    rest = tensor[~mask]
    if not tensor[mask].isfinite().any() or len(rest) == 0 or rest.abs().max() > _VALUES_WITHIN:
        return None
    return mask


def _require_memory(subject: Subject) -> None:
    """Refuse at once what would end in swapping or the kernel's out-of-memory killer."""
    needed = 8 * sum(t.numel() for t in (*subject.state.values(), *subject.results.values()))
    with contextlib.suppress(OSError, StopIteration), open("/proc/meminfo") as file:
        free = 1024 * int(next(ln for ln in file if ln.startswith("MemAvailable")).split()[1])
        if needed > free:
            raise MemoryError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _brief(error: Exception) -> str:
    """Without quoted paths, since this goes into a published file."""
    words = (str(error).strip().splitlines() or [type(error).__name__])[0].split()
    return " ".join("..." if word.count("/") + word.count("\\") > 1 else word for word in words)[
        :160
    ]
