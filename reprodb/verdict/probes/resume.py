"""Does training go on from a checkpoint as if it had not stopped?"""

from __future__ import annotations

from reprodb.schema.calls import Resumption, Unrestored
from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING
from reprodb.verdict import bounds
from reprodb.verdict.probes.finding import SKIPPED, Finding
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


def inapplicable(steps: int, *, is_script: bool, has_command: bool) -> Finding | None:
    if is_script and not has_command:
        return Finding(SKIPPED, 'Give the command that resumes it: --resume "train.py --resume".')
    if not is_script and steps < 2:
        why = 'The case does not train. Give it "optimizer" and 2 or more "steps".'
        return Finding(SKIPPED, why)
    return None


def without_checkpoint(steps: int) -> Finding:
    message = f"The script saved no checkpoint in its first {steps} steps."
    return Finding(SKIPPED, message, "Give it an argument that saves sooner, or more --steps.")


def _is_missed(state: Unrestored) -> bool:
    """A generator that the steps leave alone is not, nor a cache that they fill again."""
    if state["kind"] == "generator":
        return state["advances"]
    if state["kind"] in ("buffer", "attribute"):
        return not state["rejoins"]
    if state["kind"] == "average":
        return state["exists"]
    return True


def _lost(found: Resumption) -> list[dict[str, str]]:
    missed = filter(_is_missed, found["unrestored"])
    lost = [{"kind": state["kind"], "name": state["name"]} for state in missed]
    holds_the_rate = any(each["kind"] == "optimizer" for each in lost)
    if found["rates_differ"] and not holds_the_rate:
        lost.append({"kind": "scheduler", "name": "the learning rate"})
    if found["batches_differ"]:
        lost.append({"kind": "data", "name": "its place among the batches"})
    return lost


def _lost_kinds(found: Resumption) -> list[str]:
    kinds = {each["kind"] for each in _lost(found)}
    return [kind for kind in _ADVICE if kind in kinds]


def _goes_on_alike(found: Resumption) -> bool:
    # These may show only at a later decay or overflow. But a rate that moved as it should have
    # shows a scheduler that is given its place in some other way.
    latent = {"optimizer", "scaler"}
    if not found["rate_moved"]:
        latent.add("scheduler")
    return found["first_step"] is None and latent.isdisjoint(_lost_kinds(found))


def may_be_noise(found: Resumption) -> bool:
    """Whether the verdict depends on whether two unbroken runs agree."""
    return not _goes_on_alike(found) and set(_lost_kinds(found)) <= {"generator", "attribute"}


def judge(found: Resumption, repeats: bool | None) -> Finding:
    """`repeats` says whether two unbroken runs agree. It is given if `may_be_noise`."""
    lost, kinds = _lost(found), _lost_kinds(found)
    facts = {
        "stop": found["stop"],
        "steps": found["steps"],
        "first_step": found["first_step"],
        "lost": lost,
        "difference": found["difference"],
    }
    names = {kind: [each["name"] for each in lost if each["kind"] == kind] for kind in kinds}
    listed = "; ".join(f"{kind} ({some(names[kind])})" for kind in kinds)
    advice = " ".join(_ADVICE[kind] for kind in kinds)
    message = f"Resumed after step {found['stop']}"
    if _goes_on_alike(found):
        message += f", the next {found['steps']} steps give the unbroken run's bits."
        if lost:
            message += f" Undecided for later steps, since this differs: {listed}."
        return Finding(IDENTICAL, message, advice, facts)
    if may_be_noise(found) and not repeats:
        if bounds.runs_agree(found["difference"], None):
            message += ", it differs as little as two unbroken runs may."
            return Finding(ROUNDING, message, facts=facts)
        if not lost:
            message += ", no state is seen to be lost. Undecided, as no two runs agree."
            return Finding(SKIPPED, message, "The repeat probe says how to make them agree.", facts)
    if found["first_step"]:
        message += f", it parts from the unbroken run at step {found['first_step']}"
    if lost:
        return Finding(CHANGED, f"{message}. Lost: {listed}.", advice, facts)
    advice = "Look for state outside the model and optimizer, such as a generator of your own."
    return Finding(CHANGED, f"{message}, though all the state in sight is back.", advice, facts)
