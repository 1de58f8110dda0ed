"""The float64 gradient against finite differences, function by function."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch

from reprodb.errors import CaseError
from reprodb.schema.calls import Departure, GradientCheck
from reprodb.schema.tensor_ids import Kind, TensorId
from reprodb.verdict import bounds, thresholds
from reprodb.worker import memory, placing
from reprodb.worker.diagnosis.flows import HOOK, Ledger, Link, Weighing
from reprodb.worker.diagnosis.repeating import differences
from reprodb.worker.loaded_case import LoadedCase
from reprodb.worker.witness import runs

_BYTES_PER_WEIGHT = 80  # as measured on distilgpt2


def _rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


class _Slopes:
    """Of one link along each direction: by finite differences, and by its backward."""

    def __init__(self, true: Any, claimed: Any, bends: Any, size: float) -> None:
        self.true, self.claimed, self.bends = true, claimed, bends
        self.error, self.slope = _rms(true - claimed), max(_rms(true), _rms(claimed))
        self.scale = max(self.slope, size)  # terms that cancel still round
        self.agree = not bounds.slope_is_off(self.error, self.scale)
        self.differ = bounds.slope_is_off(self.error, self.scale, _rms(bends))
        self.flat = not bounds.slope_is_off(_rms(true), self.scale)

    @property
    def difference(self) -> float:
        return self.error / ((self.scale if self.agree else self.slope) or 1)

    @property
    def ratio(self) -> float | None:
        ratio = float(self.claimed @ self.true / (self.true @ self.true or 1))
        rest = _rms(self.claimed - ratio * self.true)
        return None if self.flat or bounds.slope_is_off(rest, self.scale) else ratio


def _slopes(run: Callable[..., Any], links: list[Link], step: float) -> list[_Slopes]:
    def sums(step: float, direction: int) -> Any:
        run(tracer=(weighing := Weighing(links, step, direction)))
        return weighing.sums

    here, ways = sums(0, 0), range(thresholds.DIRECTIONS)
    up, down = (np.stack([sums(sign * step, way) - here for way in ways], -1) for sign in (1, -1))
    slopes, bends = (up - down) / (2 * step), (up + down) / (2 * step)
    return [
        _Slopes(slope[0], slope[1], bend[0] - bend[1], float(np.sqrt(squares)))
        for slope, bend, squares in zip(slopes, bends, here[:, 2])
    ]


def _kind(link: Link, slopes: _Slopes) -> str:
    if slopes.agree:
        return "untested" if link.custom and slopes.flat and link.name != HOOK else ""
    # A quantiser's stand-in gradient is no mere multiple of the true one.
    if link.custom and (slopes.flat or (link.rounds and slopes.ratio is None)):
        return "straight-through" if slopes.flat else "quantiser"
    if not slopes.differ:
        return "kink"
    if not link.custom:
        return "torch"
    if (link.copies or link.name == HOOK) and (slopes.ratio or 0) < 0:
        return "reversal"
    return "hook" if link.name == HOOK else "wrong"


def _at(ledger: Ledger, call: int, kind: str, function: str = "") -> Departure:
    module = ledger.calls[max(call, 0)]
    return {
        "kind": kind,
        "module": module.name,
        "type": module.kind or None,
        "function": function,
        "difference": None,
        "ratio": None,
    }


def _departures(run: Callable[..., Any], ledger: Ledger, found: GradientCheck) -> Iterator[Any]:
    links = ledger.links
    whole, *fine = _slopes(run, links, thresholds.DIFFERENCE_STEP)
    found["difference"], coarse = whole.difference, None
    for index, (link, slopes) in enumerate(zip(links[1:], fine), 1):
        if link.custom and _kind(link, slopes) == "kink":
            try:
                coarse = coarse or _slopes(run, links, thresholds.COARSE_STEP)
            except CaseError:
                coarse = [whole, *fine]
            slopes = min(slopes, coarse[index], key=lambda each: _rms(each.bends))
        if kind := _kind(link, slopes):
            sizes = {"difference": slopes.difference, "ratio": slopes.ratio}
            yield {**_at(ledger, link.call, kind, link.name), **({} if slopes.agree else sizes)}
        if link.detached and link.flows:
            yield _at(ledger, link.call, "detach", link.name)
        if link.overwritten:
            yield _at(ledger, link.call, "overwritten", link.name)
    off = [slopes for slopes in fine if not slopes.agree]
    claimed = whole.claimed + sum(slopes.true - slopes.claimed for slopes in off)
    size = max(slopes.scale for slopes in (whole, *fine))
    rest = _Slopes(whole.true, claimed, whole.bends - sum(s.bends for s in off), size)
    if not (rest.agree or any(link.overwritten for link in links)):
        kind = "unplaced" if rest.differ else "kink"
        yield {**_at(ledger, 0, kind), "difference": rest.difference}


def _recomputed(ledger: Ledger, apart: Mapping[TensorId, float], kind: str) -> Departure:
    """The checkpoint at or after the last parameter whose gradient differs."""
    names = {name.path for name in apart if name.kind is Kind.PARAM_GRAD}
    users = (point.call for point in ledger.points if point.kind == "param" and point.slot in names)
    call = next(users, 0)
    call = min((later for later in ledger.checkpointed if later >= call), default=call)
    while ledger.calls[call].parent in ledger.checkpointed:
        call = ledger.calls[call].parent
    return {**_at(ledger, call, kind), "difference": max(apart.values())}


def _finite(link: Link, *sides: str) -> bool:
    return all(g.isfinite().all() for side in sides for _, g in link.flows.get(side, ()))


def check(loaded: LoadedCase) -> GradientCheck:
    device = None if placing.has_float64(loaded.device) else torch.device("cpu")
    needed = _BYTES_PER_WEIGHT * sum(t.numel() for n, t in loaded.results.items() if n.is_gradient)
    if (device or loaded.device).type == "cpu" and needed > memory.available():
        raise CaseError(f"It needs about {needed / 1e9:.0f} GB. Freeze most of its parameters.")
    observer = runs.observed(loaded)
    run = functools.partial(runs.witness, loaded, observer, adopt=False, device=device)
    own, ledger = run()[0], Ledger()
    kept = run(tracer=ledger)[0]
    apart = {n: d for n, d in differences(kept, own).items() if bounds.slope_is_off(d, 1)}
    lacking = {}
    for name, leaf in ledger.leaves.items():
        gradient = name.as_kind(Kind.PARAM_GRAD)
        if name.kind is Kind.PARAM and gradient not in own:
            used = "cut off" if id(leaf) in ledger.read else "unused"
            lacking[name.path] = "dropped" if gradient in kept else used
    whole, *links = ledger.links
    found: GradientCheck = {
        "problem": "",
        "functions": sum(bool(link.flows) for link in links),
        "difference": 0.0,
        "departures": [],
        "no_gradient": lacking,
    }
    if "leaves" not in whole.flows:
        return {**found, "problem": "no gradient reaches a weight or an input"}
    if ledger.nests_a_backward:
        return {**found, "problem": "its forward pass takes gradients. Try torch's gradcheck"}
    if any(name.kind in (Kind.OUTPUT, Kind.LOSS) for name in apart):
        return {**found, "problem": "its float64 results differ from run to run"}
    if any(t.isnan().any() for name, t in own.items() if name.kind in (Kind.OUTPUT, Kind.LOSS)):
        return {**found, "problem": "its results hold NaN"}
    if apart := {name: by for name, by in apart.items() if name.is_gradient}:
        kind = "dropped" if any(name not in own for name in apart) else "recomputed"
        kind = "redrawn" if kind == "recomputed" and observer.draws.redrawn else kind
        found["departures"].append(_recomputed(ledger, apart, kind))
    del own, kept
    if not _finite(whole, "leaves"):
        last = next((k for k in links[::-1] if not _finite(k, "arguments", "leaves")), whole)
        found["departures"].append(_at(ledger, last.call, "nonfinite", last.name))
        return found
    try:
        found["departures"] += _departures(run, ledger, found)
    except CaseError as error:
        found["problem"] = str(error)
    return found
