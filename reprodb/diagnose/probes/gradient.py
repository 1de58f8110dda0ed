"""The `gradient` probe: is the gradient the derivative of what the case computes?"""

from __future__ import annotations

from typing import Any

from reprodb.diagnose.probes.prober import SKIPPED, Finding, Prober, Variant, located
from reprodb.errors import Aborted, CaseError
from reprodb.schema.calls import Departure
from reprodb.schema.records import CHANGED, ROUNDING
from reprodb.verdict.results import some

# What each kind of departure means, and for a fault what to do.
_FAULTS = {
    "wrong": (
        "the backward of {function} is not the derivative of its forward",
        "Unless that is meant, mend it. torch.autograd.gradcheck tests it alone, in float64.",
    ),
    "hook": ("a hook changes the gradient", "Unless that is meant, have the hook return None."),
    "redrawn": (
        "a checkpoint draws other random numbers in the backward pass",
        "Leave preserve_rng_state=True in checkpoint, and draw from torch's default generator.",
    ),
    "recomputed": (
        "the backward pass works on other values than the forward pass had",
        "Look for a checkpoint whose function gives another result when called again, or a write "
        "through .data to a tensor that was already used.",
    ),
    "dropped": (
        "a reentrant checkpoint drops the gradients of the parameters inside it",
        "Pass use_reentrant=False to checkpoint, or give it an input that requires a gradient.",
    ),
    "nonfinite": (
        "the gradient becomes NaN or infinite in {function}",
        "Look for sqrt, log, norm or a division at zero, also in a branch that `where` discards.",
    ),
}
_MEANT = {
    "detach": "{function} takes a detached value, which was held fixed",
    "overwritten": "what {function} takes was overwritten outside autograd",
    "straight-through": "{function} has steps, and its backward is a straight-through estimator",
    "reversal": "{function} reverses the gradient",
}
_OPEN = {
    "kink": "{function} is not smooth here: it is at a kink, or rounds inside",
    "quantiser": "{function} rounds or takes signs, so its backward may be meant as an estimate",
    "torch": "torch's own gradient of {function} is not the derivative here; it defines a few so, "
    "as for padding_idx",
    "untested": "{function} was not tested, since nothing moves it or no gradient reaches it",
    "unplaced": "the gradient is off where no function could be watched: in a parameter's or a "
    "module's hook, TorchScript, C++ or a backward pass within the forward pass",
}
_WORDS = {**{kind: words for kind, (words, _) in _FAULTS.items()}, **_OPEN, **_MEANT}


def _described(departures: list[Departure]) -> list[dict[str, Any]]:
    """One for each function of a module. Faults come first, in the backward pass's order."""
    distinct = {(d["kind"], d["module"], d["function"]): d for d in reversed(departures)}
    found = []
    for each in sorted(distinct.values(), key=lambda d: list(_WORDS).index(d["kind"])):
        kind = each["kind"]
        words = _WORDS[kind].format(function=each["function"] or "the case")
        if kind in ("wrong", "hook", "reversal") and each["ratio"] is not None:
            words += f": it gives {each['ratio']:.5g} times the derivative"
        status = "fault" if kind in _FAULTS else "meant" if kind in _MEANT else "undecided"
        found.append({**each, "phase": "backward", "status": status, "detail": words})
    return found


def gradient(prober: Prober) -> Finding:
    if "world_size" in prober.record.environment:
        return Finding(SKIPPED, "Ranks average their gradients. Probe the case in one process.")
    if prober.job.script:
        return Finding(SKIPPED, "It needs a loss that it can call. Probe the model as a case.")
    with prober.run(Variant({})) as run:
        try:
            found = run.call.check_gradient()
        except Aborted:
            raise
        except CaseError as error:
            return Finding(SKIPPED, f"Finite differences need a float64 run. {error}")
        departures = located(run, _described(found["departures"]))
    lacking = found["no_gradient"]
    facts = {
        "functions": found["functions"],
        "slope_difference": found["difference"],
        "departures": departures,
        "no_gradient": lacking,
    }
    kinds = [each["kind"] for each in departures]
    if kinds and kinds[0] in _FAULTS:
        message = f"The gradient is wrong: {departures[0]['detail']}."
        return Finding(CHANGED, message, _FAULTS[kinds[0]][1], facts)
    advice = ""
    if cut := [name for name, why in lacking.items() if why == "cut off"]:
        advice = (
            f"If {some(cut)} should learn, look for detach, no_grad, .item() or a result that the "
            "loss does not use."
        )
    if found["problem"]:
        return Finding(SKIPPED, f"The case cannot be judged: {found['problem']}.", advice, facts)
    if "unplaced" in kinds:
        message = "Undecided: finite differences do not match, in a place that cannot be watched."
        return Finding(SKIPPED, message, "Probe the parts of the model one at a time.", facts)
    message = f"The gradient agrees with finite differences in {found['functions']:,} calls"
    return Finding(ROUNDING, message + ", except as listed" * bool(kinds) + ".", advice, facts)
