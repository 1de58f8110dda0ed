"""From a run on the old weights to an answer: was it a refactor?"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from reprodb.schema import sketch
from reprodb.schema.records import CHANGED, ERROR, STALE, Record
from reprodb.schema.tensor_ids import LOSS, Kind, TensorId
from reprodb.schema.terms import REFACTOR, Terms
from reprodb.verdict import bounds, difference, thresholds
from reprodb.verdict.noise import NoiseModel
from reprodb.verdict.refactors import key_map
from reprodb.verdict.refactors.guessing import Guess
from reprodb.verdict.refactors.structure import TABLES, Structure
from reprodb.verdict.results import SAME, UNKNOWN, Comparison, some

_LISTED = 12
_BY_HAND = "Pair them by hand with `reprodb compare --map OLD=NEW`, or with map={...} in Python."
_DOUBTFUL = "Undecided: the results are far apart, and the weights may have been paired wrongly."
_EDITED = (
    "On the old values it gives the old results, but it now builds {} in another way. An edited "
    "initialiser, input or table is no refactor."
)


@dataclass
class Trial:
    """One guess, run on the old weights."""

    guess: Guess
    gaps: list[float] = field(default_factory=list)  # of each result, as a share of its scale
    edited: list[TensorId] = field(default_factory=list)
    missing: list[TensorId] = field(default_factory=list)  # old values that could not be had
    kept: list[TensorId] = field(default_factory=list)  # differs, and stayed the new model's own

    @property
    def rank(self) -> tuple[bool, float]:
        """The lowest is the best."""
        return bool(self.missing), sum(min(gap, 1) for gap in self.gaps) / (len(self.gaps) or 1)


def worth_trying(golden: Record, actual: Record, comparison: Comparison) -> bool:
    """Whether other names, shapes or starting values may be all that is wrong."""
    if comparison.passed or comparison.verdict == ERROR or "world_size" in actual.environment:
        return False
    both = [(f, actual.state[name]) for name, f in golden.state.items() if name in actual.state]
    weights = (name for name in golden.state if name in actual.state and name.kind not in TABLES)
    if any(golden.state[name].dtype != actual.state[name].dtype for name in weights):
        return False
    renamed = (golden.tensors.keys(), golden.state.keys()) != (
        actual.tensors.keys(),
        actual.state.keys(),
    )
    return renamed or any(old.bits != new.bits for old, new in both)


def gaps(golden: Record, actual: Record, terms: Terms) -> list[float]:
    """A result that only one side has counts as far, unless that is an old output."""
    noise, found = NoiseModel(golden), []
    for name in filter(terms.covers, {**golden.tensors, **actual.tensors}):
        old, new = golden.tensors.get(name), actual.tensors.get(name)
        if not (old and new and old.shape == new.shape):
            found += [math.inf] * (name.kind is not Kind.OUTPUT or bool(new))
        elif old.bits == new.bits:
            found.append(0.0)
        else:
            apart = difference.between(*(difference.result(r, name) for r in (golden, actual)))
            scale = noise.of(name, old).scale if old.norm is not None else 0.0
            found.append(apart.norm / scale if apart and scale else math.inf)
    return found


def fits(golden: Record, trial: Trial) -> bool:
    """Whether rounding may be all that is left, so that no other guess need be tried."""
    return not trial.missing and max(trial.gaps, default=0) <= bounds.tolerance(
        NoiseModel(golden).precision
    )


def likeliest(trials: Sequence[Trial]) -> Trial:
    """Where none fits. If none even comes near, the first guess is as good as any."""
    best = min(trials, key=lambda trial: trial.rank)
    return best if trials[0].missing or best.rank[1] <= thresholds.PAIRED else trials[0]


def terms_for(golden: Record, actual: Record, terms: Terms, kept: Collection[TensorId]) -> Terms:
    """What cannot be compared, between a golden and a run under its names."""
    one_sided = golden.tensors.keys() ^ actual.tensors.keys()
    left_out = {name for name in one_sided if name.is_gradient and _truly_zero(golden, name)}
    left_out |= {name.as_kind(Kind.PARAM_GRAD) for name in kept if name.kind is Kind.PARAM}
    left_out |= {name for name in one_sided if terms.own_weights and name.kind is Kind.PARAM_GRAD}
    if terms.implementations:
        left_out |= {n for n in one_sided if not n.is_gradient and n.kind is not Kind.OUTPUT}
        for kind in (Kind.PARAM_GRAD, Kind.INPUT_GRAD, Kind.UNNAMED_GRAD):
            sides = [{n for n in record.tensors if n.kind is kind} for record in (golden, actual)]
            if LOSS in one_sided or not all(sides):
                left_out.update(*sides)
    own = frozenset([*kept, *(golden.state.keys() ^ actual.state.keys())])
    if terms.implementations:  # it holds the same numbers, in a dtype of its own
        own |= {n for n, f in golden.state.items() if f.dtype != actual.state.get(n, f).dtype}
    return replace(terms, left_out=terms.left_out | left_out, own_state=own, paired=True)


def _truly_zero(golden: Record, name: TensorId) -> bool:
    """As the gradient of a bias before a norm is. Such a parameter is dead."""
    old, witness = golden.tensors.get(name), golden.array("witness", name)
    if old is None or witness is None or not old.floor:
        return False
    return sketch.norm(witness) < thresholds.ZERO * old.floor


def conclude(
    old: Structure, new: Structure, trial: Trial, run: Comparison, terms: Terms
) -> Comparison:
    """`run` is the trial against the golden. A proof is a pass whose `function` is the same."""
    guess, notes = trial.guess, [*run.notes, *_uncompared(new, trial, terms)]
    paired = key_map.of(old, new, guess)
    run = replace(run, refactor=paired, notes=notes)
    if run.passed:
        if not terms.implementations and (edited := trial.edited + _resized(old, new, guess)):
            return Comparison(
                STALE, None, _EDITED.format(some(edited)), stale=edited, refactor=paired
            )
        words = ["the same function" * (run.function == SAME), paired.summary]
        return replace(run, refactor=replace(paired, summary="; ".join(filter(None, words))))
    if terms.own_weights or (terms.implementations and not (old.weights and new.weights)):
        return run
    lost, gained = _left_over(old, guess.linked(0)), _left_over(new, guess.linked(1))
    if lost or gained:
        sizes = {
            sum(side.state[n].numel for n in names) for side, names in ((old, lost), (new, gained))
        }
        trained = any(
            r.name.kind is Kind.PARAM_GRAD and r.cause == "structure" for r in run.tensors
        )
        if terms.implementations or (trained and len(sizes) == 1):
            return unpaired(old, new, [lost, gained])
        if trained:
            message = _other_parameters(lost, gained)
            return replace(run, cause="structure", message=message, function=CHANGED)
    elif guess.plain:
        return run
    if max(trial.gaps, default=math.inf) <= thresholds.PAIRED:
        return run
    return replace(run, function=UNKNOWN, message=f"{_DOUBTFUL} {_BY_HAND}")


def _left_over(side: Structure, linked: Collection[TensorId]) -> list[TensorId]:
    """Where some weights have a gradient, those without one may well be dead."""
    return [n for n in side.weights if n not in linked and (n in side.trained or not side.trained)]


def _other_parameters(lost: Sequence[TensorId], gained: Sequence[TensorId]) -> str:
    both = ("lost", lost), ("gained", gained)
    words = [f"{verb} {some([name.path for name in names])}" for verb, names in both if names]
    return f"The model trains other parameters: it {' and '.join(words)}."


def unpaired(old: Structure, new: Structure, left: Sequence[Sequence[TensorId]]) -> Comparison:
    before, after = (
        some([f"{name.path}{side.shape(name)}" for name in names], _LISTED) or "nothing"
        for side, names in zip((old, new), left, strict=True)
    )
    message = (
        f"The models cannot be paired. Left over in the reference: {before}. In the candidate: "
        f"{after}. {_BY_HAND} If the candidate converts the weights itself, let it keep its own."
    )
    return Comparison(ERROR, None, message)


def without_old_weights(names: Sequence[TensorId]) -> Comparison:
    message = (
        f"The old values of {some(names)} are too large for the golden to keep, and no commit at "
        "hand builds them. Fetch the golden's commit, or record with --full before a refactor."
    )
    return Comparison(ERROR, None, message)


def _resized(old: Structure, new: Structure, guess: Guess) -> list[TensorId]:
    """Tables and inputs that kept their name and dtype, but not their size."""
    lone = (
        n for n in old.of_kind(Kind.INPUT, *TABLES) if n in new.state and n not in guess.linked(0)
    )
    return [name for name in lone if old.state[name].dtype == new.state[name].dtype]


def _uncompared(new: Structure, trial: Trial, terms: Terms) -> list[str]:
    notes = []
    if lone := [name for name in new.outputs if name not in trial.guess.linked(1)]:
        notes.append(f"Not compared, since only the new side has them: {some(lone)}.")
    skipped = sorted(n for n in terms.left_out if n.is_gradient or n == LOSS)
    if terms.implementations and skipped:
        notes.append(f"Not compared, since the other side has no counterpart: {some(skipped)}.")
    if tables := [name for name in trial.kept if name.kind in TABLES]:
        notes.append(f"These differ, and the new side kept its own: {some(tables)}.")
    return notes


def for_check(plain: Comparison, proof: Comparison | None, allow: Collection[str]) -> Comparison:
    """The verdict stays `plain` unless refactors are allowed and the `proof` decides."""
    allowed = REFACTOR in allow
    if proof is None:
        return plain
    if proof.verdict == STALE:
        stays, note = plain.verdict == STALE or not allowed, proof.message
    elif proof.function == UNKNOWN:
        why = proof.message or "It passes on the old weights, but no float64 witness proves it."
        stays, note = True, f"Not shown to be a refactor. {why}"
    else:
        stays, note = not allowed, proof.message and f"On the old weights: {proof.message}"
    if not stays:
        return proof
    paired = proof.refactor if proof.function != UNKNOWN else None
    notes = [*plain.notes, *filter(None, [note])]
    return replace(plain, function=proof.function, refactor=paired, notes=notes)
