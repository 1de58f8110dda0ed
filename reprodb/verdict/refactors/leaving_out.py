"""What cannot be compared, between a golden and a run under its names."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from reprodb.schema import sketch
from reprodb.schema.records import Record
from reprodb.schema.tensor_ids import LOSS, Kind, TensorId
from reprodb.schema.terms import Terms
from reprodb.verdict import thresholds


def terms_for(golden: Record, actual: Record, terms: Terms, kept: Collection[TensorId]) -> Terms:
    """`kept` is state that differs, and was not given to the new model."""
    one_sided = golden.tensors.keys() ^ actual.tensors.keys()
    left_out = {name for name in one_sided if name.is_gradient and _truly_zero(golden, name)}
    own = {*kept, *(golden.state.keys() ^ actual.state.keys())}
    if terms.implementations or terms.own_weights:
        left_out |= _of_one_rival(golden, actual, terms)
        own |= {n for n, f in golden.state.items() if f.dtype != actual.state.get(n, f).dtype}
    return replace(terms, left_out=frozenset(left_out), own_state=frozenset(own), paired=True)


def has_gradients(record: Record) -> bool:
    return any(name.is_gradient for name in record.tensors)


def _of_one_rival(golden: Record, actual: Record, terms: Terms) -> set[TensorId]:
    """A rival may keep a cache of its own, run without gradients, or hide its weights."""
    one_sided = golden.tensors.keys() ^ actual.tensors.keys()
    found = {name for name in one_sided if not name.is_gradient and name.kind is not Kind.OUTPUT}
    if LOSS in one_sided or not (has_gradients(golden) and has_gradients(actual)):
        return found | {name for name in (*golden.tensors, *actual.tensors) if name.is_gradient}
    weighted = all(any(n.kind is Kind.PARAM for n in record.state) for record in (golden, actual))
    if terms.own_weights or not weighted:
        found |= {
            name
            for name in (*golden.tensors, *actual.tensors)
            if name.kind in (Kind.PARAM_GRAD, Kind.UNNAMED_GRAD)
        }
    return found


def _truly_zero(golden: Record, name: TensorId) -> bool:
    """As the gradient of a bias before a norm is. Such a parameter is dead."""
    old, witness = golden.tensors.get(name), golden.array("witness", name)
    if old is None or witness is None or not old.floor:
        return False
    return sketch.norm(witness) < thresholds.ZERO * old.floor
