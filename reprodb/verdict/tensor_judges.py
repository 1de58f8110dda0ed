"""The rule for one tensor. Each judge answers, or passes on to the next with None."""

from __future__ import annotations

import math
from collections.abc import Callable

from reprodb.schema import dtypes, sketch
from reprodb.schema.tensor_ids import LOSS, Kind
from reprodb.verdict import bounds, difference, thresholds
from reprodb.verdict.pairing import ABSENT, Pair
from reprodb.verdict.results import Ruling, decisive, measured


def hidden_by_16_bits(pair: Pair) -> Ruling | None:
    """A slight slip can leave their bits as they were. A proof asks the witnesses all the same."""
    if not (pair.sides.bits_prove_little and pair.old.bits == pair.new.bits) or pair.is_integer:
        return None
    steady = not pair.doubt and pair.name not in pair.sides.old.unsettled
    return pair.witness if steady and pair.witness and pair.witness.cause else None


def same_hash(pair: Pair) -> Ruling | None:
    return Ruling(None) if pair.old.bits == pair.new.bits else None


def written_on_one_side(pair: Pair) -> Ruling | None:
    """An input is a result only if the run writes to it, which switching `inplace` changes."""
    optional = pair.name.kind in (Kind.INPUT, Kind.CONSTANT)
    return Ruling("exact") if pair.one_sided and optional else None


def routed_at_a_tie(pair: Pair) -> Ruling | None:
    """An expert that loses its only token at a tie loses its gradient too."""
    old, new = pair.sides.old.facts, pair.sides.new.facts
    rerouted = pair.one_sided or (pair.old.dtype == pair.new.dtype and not pair.same_layout)
    followed = all(f.floor is not None for f in (pair.old, pair.new) if f is not ABSENT)
    agree = pair.sides.tied and old.witness_layout and old.witness_layout == new.witness_layout
    return Ruling("tie") if rerouted and followed and agree and pair.name.of_one_pass else None


def other_layout(pair: Pair) -> Ruling | None:
    return None if pair.same_layout or pair.cast_by_design else Ruling("exact", "structure")


def integer_tolerance(pair: Pair) -> Ruling | None:
    """By exact name only: a pattern that was written for floats must not excuse token ids."""
    own = next((t for t in pair.sides.tolerances if t.pattern == pair.name), None)
    if not (own and pair.is_integer and pair.apart):
        return None
    return Ruling("tolerance", None if pair.apart.norm <= own.allowance(pair.old) else "structure")


def integers(pair: Pair) -> Ruling | None:
    """They may differ only at a tie: each run matches its witness, and the free witnesses agree."""
    if not pair.is_integer:
        return None
    agree = pair.old.witness_sha256 and pair.old.witness_sha256 == pair.new.witness_sha256
    at_a_tie = pair.sides.tied and agree and pair.old.floor == pair.new.floor == 0
    return Ruling("tie") if at_a_tie else Ruling("exact", "structure")


def nan_or_inf_moved(pair: Pair) -> Ruling | None:
    return Ruling("exact", "nonfinite") if pair.old.nonfinite != pair.new.nonfinite else None


def own_tolerance(pair: Pair) -> Ruling | None:
    name = pair.name.with_masks(True)
    own = next((t for t in pair.sides.tolerances if t.matches(name)), None)
    return pair.within("tolerance", own.allowance(pair.old)) if own else None


def trained_value(pair: Pair) -> Ruling | None:
    """Rounding compounds over many steps, so only the witness and the loss curve can tell.

    The curve shows a faulty kernel in the optimizer, which the first step does not. Where a cast
    has come or gone, every value's accuracy counts: a moving average never reaches the loss.
    """
    sides = pair.sides
    if pair.doubt or not sides.old.on_trajectory(pair.name):
        return None
    cast = sides.recast or pair.new.fits_16_bits > pair.old.fits_16_bits
    ratio = thresholds.FLOOR_RATIO if cast else thresholds.CURVE_RATIO
    least = (pair.excused or thresholds.HARMLESS_ERROR) * pair.before.scale
    curves = [(pair.new, pair.before), (pair.old, pair.after)][: 2 if sides.recast else 1]

    def allowance(floor: float) -> float:
        capped = min(ratio * floor, thresholds.CURVE_CAP * pair.before.scale)
        return max(capped, thresholds.FLOOR_RATIO * floor, least)

    accuracy = [
        measured("floor", "precision", curve.floor or 0.0, allowance(expected.floor))
        for curve, expected in curves
        if pair.name == LOSS or cast
    ]
    return decisive(pair.witness, *accuracy)


def truly_zero(pair: Pair) -> Ruling | None:
    """Terms that cancel, as for a bias before a norm, leave only rounding and no digit to lose.

    Other kernels leave other amounts of it. Where nothing says that others ran, more is a fault.
    """
    if not (pair.sides.moved or pair.sides.terms.paired or pair.excused):
        return None
    witnesses = (record.array("witness", pair.name) for record in pair.sides.records)
    least = thresholds.ZERO * max(pair.old.floor or 0.0, pair.new.floor or 0.0)
    zero = all(witness is not None and sketch.norm(witness) < least for witness in witnesses)
    if not zero or pair.new.floor is None or pair.sides.recast:
        return None
    allowance = max(thresholds.HARMLESS_RATIO * pair.before.floor, pair.excused * pair.before.scale)
    return measured("floor", "precision", pair.new.floor, allowance)


def against_one_witness(pair: Pair) -> Ruling | None:
    """A rival without float64 has to come about as near the witness as its reference does."""
    sides, truth = pair.sides, pair.sides.golden.array("witness", pair.name)
    if not sides.terms.implementations or pair.before.doubt or pair.after.far:
        return None
    if not (pair.after.doubt or pair.new.grain):
        return None
    own = difference.result(sides.actual, pair.name).sketch()
    truths = (truth, sides.golden.array("tied", pair.name))
    errors = [gap for each in truths if (gap := difference.distance(each, own)) is not None]
    allowance = max(thresholds.RIVAL_FLOORS * pair.before.floor, pair.excused * pair.before.scale)
    error = min(errors, default=math.inf)
    return measured("reference", "math", error, allowance, pair.old.numel > sketch.SIZE)


def no_witness(pair: Pair) -> Ruling | None:
    """The native results decide, against what rounding was measured to do to them."""
    sides, before, after = pair.sides, pair.before, pair.after
    if not pair.doubt or (pair.witness and after.far and not before.far):
        return None
    narrowest = dtypes.coarsest(sides.old.precision, pair.old.dtype)
    allowance = max(bounds.tolerance(narrowest), pair.excused) * before.scale
    known = not before.doubt or (sides.old.jittered and pair.old.jitter is not None)
    if known and dtypes.real(narrowest) != "float64" and not pair.excused:
        allowance = min(allowance, thresholds.HARMLESS_RATIO * before.floor)
        # Other kernels may be less accurate than jitter shows. After an edit, it has to show it.
        if not (sides.unedited and sides.moved):
            allowance = min(allowance, thresholds.FLOOR_RATIO * after.floor * (not sides.recast))
    return pair.within("dtype", max(allowance, thresholds.FLOOR_RATIO * before.floor))


def newly_far(pair: Pair) -> Ruling | None:
    """A faulty kernel, or a witness that lost its way: the native results tell which."""
    allowance = thresholds.NEWLY_FAR_FLOORS * pair.before.floor
    return pair.within("floor", allowance) if pair.after.far else None


def witness_moved(pair: Pair) -> Ruling | None:
    return pair.witness if pair.witness and pair.witness.cause else None


def unseen_tie(pair: Pair) -> Ruling | None:
    """A compiled model's ties cannot be watched, so they count against its gradients' accuracy."""
    unseen = [side for side in (pair.sides.old, pair.sides.new) if side.facts.ties_unseen]
    if not (unseen and pair.name.is_gradient and accuracy(pair).cause) or pair.sides.recast:
        return None
    error = max(pair.old.floor or 0.0, pair.new.floor or 0.0)
    allowance = max(side.tie_effect(pair.name, pair.before.scale) for side in unseen)
    if error > allowance:
        return None
    ruling = decisive(pair.witness, measured("floor", "precision", error, allowance))
    return ruling._replace(remark="unseen tie")


def accuracy(pair: Pair) -> Ruling:
    """Is the same function computed markedly worse, or better? This one always answers."""
    rulings, remark, scale = [], "", pair.before.scale
    largest = max(pair.old.absmax, scale / math.sqrt(pair.old.numel))
    # Adam follows the sign of a gradient near zero, which moves a lone weight by a whole step.
    stepped = pair.sides.new.facts.optimizer_steps and not pair.name.of_one_pass
    ways = (pair.new, pair.before), (pair.old, pair.after)
    for side, expected in ways[: 1 if pair.sides.terms.implementations else 2]:  # it may be better
        for rule, error, noise, ratio, size in (
            ("floor", side.floor or 0.0, expected.floor, thresholds.FLOOR_RATIO, scale),
            ("peak", side.peak, expected.peak, thresholds.PEAK_RATIO, largest),
        )[: 1 if stepped else 2]:
            harmless = pair.excused * size
            if not (pair.excused or pair.sides.recast):
                harmless = min(thresholds.HARMLESS_RATIO * noise, thresholds.HARMLESS_ERROR * size)
                if rule == "floor" and ratio * noise < error <= harmless:
                    remark = "other accuracy"
                harmless = harmless * ratio / thresholds.FLOOR_RATIO
            rulings.append(measured(rule, "precision", error, max(ratio * noise, harmless)))
    return decisive(pair.witness, *rulings)._replace(remark=remark)


JUDGES: list[Callable[[Pair], Ruling | None]] = [
    hidden_by_16_bits,
    same_hash,
    written_on_one_side,
    routed_at_a_tie,
    other_layout,
    integer_tolerance,
    integers,
    nan_or_inf_moved,
    own_tolerance,
    trained_value,
    truly_zero,
    against_one_witness,
    no_witness,
    newly_far,
    witness_moved,
    unseen_tie,
    accuracy,
]


def judge(pair: Pair) -> Ruling:
    return next(ruling for each in JUDGES if (ruling := each(pair)))
