"""The `resume` probe: does training go on from a checkpoint as if it had not stopped?"""

from __future__ import annotations

import dataclasses

from reprodb.diagnose.probes.prober import SKIPPED, Finding, Prober
from reprodb.engine import expanding
from reprodb.schema.calls import Resumption
from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING
from reprodb.verdict import bounds
from reprodb.verdict.results import some

# What to do about each kind of lost state, with the likeliest cause of the others first.
_ADVICE = {
    "weight": "Load the model's state_dict(), and save it in the dtype that it trains in.",
    "optimizer": "Save and load the optimizer's state_dict().",
    "scheduler": "Save and load the scheduler's state_dict(), and make it before loading the "
    "optimizer's. If you count the steps yourself, look for one too many or too few.",
    "scaler": "Save and load the GradScaler's state_dict().",
    "buffer": "A buffer with persistent=False is not in state_dict(). Make it persistent.",
    "average": "Save and load the moving average of the weights too.",
    "attribute": "Only parameters and buffers are in state_dict(). Register it as a buffer.",
    "generator": "Save and restore the generators, as with torch.get_rng_state().",
    "data": "Save the sampler's seed and position, and skip the batches that were used.",
}


def resume(prober: Prober) -> Finding:
    script, command = prober.job.script, prober.options.resume
    if script and not command:
        return Finding(SKIPPED, 'Give the command that resumes it: --resume "train.py --resume".')
    if not script and prober.record.rules.steps < 2:
        return Finding(
            SKIPPED, 'The case does not train. Give it "optimizer" and 2 or more "steps".'
        )
    with prober.run(prober.plain) as run, expanding.hiding(command):
        call = run.call
        found = (
            call.resumed_script(dataclasses.asdict(expanding.expanded(command)))
            if script and command
            else call.resumed_case()
        )
    if found is None:
        message = f"The script saved no checkpoint in its first {prober.record.rules.steps} steps."
        return Finding(SKIPPED, message, "Give it an argument that saves sooner, or more --steps.")
    finding = _judged(prober, found)
    finding.facts = {key: value for key, value in found.items() if key != "rate_moved"}
    return finding


def _judged(prober: Prober, found: Resumption) -> Finding:
    kinds = [kind for kind in _ADVICE if any(lost["kind"] == kind for lost in found["lost"])]
    names = {k: some([lost["name"] for lost in found["lost"] if lost["kind"] == k]) for k in kinds}
    lost = "; ".join(f"{kind} ({names[kind]})" for kind in kinds)
    stopped, advice = (
        f"Resumed after step {found['stop']}",
        " ".join(map(_ADVICE.__getitem__, kinds)),
    )
    # These may show only at a later decay or overflow. But a rate that moved as it should have
    # shows a scheduler that is given its place in some other way.
    latent = {"optimizer", "scaler", *["scheduler"] * (not found["rate_moved"])} & set(kinds)
    if found["first_step"] is None and not latent:
        message = f"{stopped}, the next {found['steps']} steps give the unbroken run's bits."
        unseen = f" Undecided for later steps, since this differs: {lost}." * bool(kinds)
        return Finding(IDENTICAL, message + unseen, advice)
    if set(kinds) <= {"generator", "attribute"} and not _repeats(prober):
        if bounds.runs_agree(found["difference"], None):
            message = f"{stopped}, it differs as little as two unbroken runs may."
            return Finding(ROUNDING, message)
        if not kinds:
            message = f"{stopped}, no state is seen to be lost. Undecided, as no two runs agree."
            return Finding(SKIPPED, message, "The repeat probe says how to make them agree.")
    parts = f", it parts from the unbroken run at step {found['first_step']}" * bool(
        found["first_step"]
    )
    if not kinds:
        advice = "Look for state outside the model and optimizer, such as a generator of your own."
        return Finding(CHANGED, f"{stopped}{parts}, though all the state in sight is back.", advice)
    return Finding(CHANGED, f"{stopped}{parts}. Lost: {lost}.", advice)


def _repeats(prober: Prober) -> bool:
    facts = prober.measured(prober.plain, "repeat").measurement
    return bool(facts and facts.repeats)
