"""From a run on the old weights to an answer: was it a refactor?"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from reprodb.schema.records import CHANGED, ERROR, STALE
from reprodb.schema.tensor_ids import LOSS, Kind, TensorId
from reprodb.schema.terms import Terms
from reprodb.verdict import thresholds
from reprodb.verdict.refactors import key_map
from reprodb.verdict.refactors.guessing import Guess
from reprodb.verdict.refactors.leaving_out import has_gradients
from reprodb.verdict.refactors.ranking import Trial
from reprodb.verdict.refactors.structure import TABLES, Structure, last_word
from reprodb.verdict.results import SAME, UNKNOWN, Comparison, some

_LISTED = 12
_BY_HAND = "Pair them by hand: `reprodb compare` takes --map OLD=NEW, with --base REV for old code."
_DOUBTFUL = "Undecided: the results are far apart, and the weights may have been paired wrongly."


def outputs_apart(old: Structure, new: Structure, guess: Guess, terms: Terms) -> Comparison | None:
    """Before anything runs. If each rival has an output to spare, the two may be one result."""
    lost = [name for name in old.outputs if name not in guess.old_named]
    gained = [name for name in new.outputs if name not in guess.new_named]
    none_shared = old.outputs and guess.old_paired.isdisjoint(old.outputs)
    if none_shared or (terms.implementations and lost and gained):
        advice = "Return them in one shape, or leave one out with `--map NAME=`."
        return _unpaired(old, lost, new, gained, advice)
    return None


def without_old_weights(names: Sequence[TensorId]) -> Comparison:
    message = (
        f"The old values of {some(names)} are too large for the golden to keep, and no commit at "
        "hand builds them. Fetch the golden's commit, or record with --full before a refactor."
    )
    return Comparison(ERROR, None, message)


def conclude(
    old: Structure, new: Structure, trial: Trial, run: Comparison, terms: Terms
) -> Comparison:
    """`run` is the trial against the golden. A proof is a pass whose `function` is the same."""
    notes = [*run.notes, *_uncompared(new, trial, terms)]
    run = replace(run, refactor=key_map.of(old, new, trial.guess), notes=notes)
    return (_passed if run.passed else _failed)(old, new, trial, run, terms)


def _passed(
    old: Structure, new: Structure, trial: Trial, run: Comparison, terms: Terms
) -> Comparison:
    """The results agree. That proves nothing if an initialiser was edited, or two were swapped."""
    paired = run.refactor
    assert paired is not None
    if not terms.implementations and (edited := trial.edited + _rebuilt(old, new, trial.guess)):
        message = (
            f"On the old values it gives the old results, but it now builds {some(edited)} in "
            "another way. An edited initialiser, input or table is no refactor."
        )
        return Comparison(STALE, None, message, stale=edited, refactor=paired)
    if trial.guess.crossed:
        pairs = some([f"{before}={after}" for before, after in paired.outputs.items()], _LISTED)
        message = f"The outputs agree only in another order, which may be a slip: {pairs}."
        return Comparison(ERROR, None, f"{message} {_BY_HAND}")
    if new.weights and has_gradients(old.record) and not has_gradients(new.record):
        run = replace(run, function=UNKNOWN)
    if terms.own_weights:  # nothing has tested how the weights were paired
        paired = replace(paired, summary="", map={}, regrouped=[], removed=[], added=[])
    redrawn = "" if terms.implementations or not trial.given else "other random draws"
    words = ["the same function" if run.function == SAME else "", paired.summary or redrawn]
    return replace(run, refactor=replace(paired, summary="; ".join(filter(None, words))))


def _failed(
    old: Structure, new: Structure, trial: Trial, run: Comparison, terms: Terms
) -> Comparison:
    """The results differ. Is that the model's doing, or the pairing's?"""
    if terms.own_weights or (terms.implementations and not (old.weights and new.weights)):
        return run
    lost = _left_over(old, trial.guess.old_named, terms)
    gained = _left_over(new, trial.guess.new_named, terms)
    trains = any(r.name.kind is Kind.PARAM_GRAD and r.cause == "structure" for r in run.tensors)
    as_many = sum(old.state[n].numel for n in lost) == sum(new.state[n].numel for n in gained)
    if (lost or gained) and (terms.implementations or (trains and as_many)):
        advice = f"If the candidate converts the weights itself, give --own-weights. {_BY_HAND}"
        return _unpaired(old, lost, new, gained, advice)
    if (lost or gained) and trains:
        both = ("lost", lost), ("gained", gained)
        words = [f"{verb} {some([name.path for name in names])}" for verb, names in both if names]
        message = f"The model trains other parameters: it {' and '.join(words)}."
        return replace(run, cause="structure", message=message, function=CHANGED, refactor=None)
    if trial.worst_gap <= thresholds.PAIRED or (trial.guess.plain and not (lost or gained)):
        return run
    return replace(run, function=UNKNOWN, message=f"{_DOUBTFUL} {_BY_HAND}")


def _left_over(side: Structure, named: Collection[TensorId], terms: Terms) -> list[TensorId]:
    """Where some weights have a gradient, those without one may well be dead."""
    live = (n for n in side.weights if n in side.trained or not side.trained)
    dead = set() if terms.implementations else terms.left_out  # their gradients are truly zero
    return [n for n in live if n not in named and n.as_kind(Kind.PARAM_GRAD) not in dead]


def _unpaired(
    old: Structure,
    lost: Sequence[TensorId],
    new: Structure,
    gained: Sequence[TensorId],
    advice: str,
) -> Comparison:
    before, after = (
        some([f"{side.key(name)}{side.shape(name)}" for name in names], _LISTED) or "nothing"
        for side, names in ((old, lost), (new, gained))
    )
    message = (
        f"The models cannot be paired. Left over in the reference: {before}. In the candidate: "
        f"{after}. {advice}"
    )
    return Comparison(ERROR, None, message)


def _rebuilt(old: Structure, new: Structure, guess: Guess) -> list[TensorId]:
    """Tables and inputs without a partner, whose name lives on in one of another size."""
    kinds = (Kind.INPUT, *TABLES)
    added = {last_word(name) for name in new.of_kind(*kinds) if name not in guess.new_named}
    return [n for n in old.of_kind(*kinds) if n not in guess.old_named and last_word(n) in added]


def _uncompared(new: Structure, trial: Trial, terms: Terms) -> list[str]:
    notes = []
    if lone := [name for name in new.outputs if name not in trial.guess.new_paired]:
        notes.append(f"Not compared, since only the new side has them: {some(lone)}.")
    skipped = sorted(n for n in terms.left_out if n.is_gradient or n == LOSS)
    if terms.implementations and skipped:
        notes.append(f"Not compared, since the other side has no counterpart: {some(skipped)}.")
    if tables := [name for name in trial.kept if name.kind in (Kind.INPUT, *TABLES)]:
        notes.append(f"These differ, and the new side kept its own: {some(tables)}.")
    return notes
