"""Older records name tensors after home paths. They are read under the names that a run has now."""

from __future__ import annotations

from reprodb.schema.records import Record
from reprodb.schema.tensor_ids import TensorId, without_homes


def update(record: Record) -> None:
    groups = (record.state, record.tensors, record.unmasked)
    renamed: dict[str, TensorId] = {}
    for group in groups:
        renamed.update(without_homes(group).items())
    if not renamed:
        return
    record.state, record.tensors, record.unmasked = (
        {renamed.get(name, name): fingerprint for name, fingerprint in group.items()}
        for group in groups
    )
    record.replayed = {renamed.get(name, name): built for name, built in record.replayed.items()}
    if record.measurement:
        record.measurement.unstable = [renamed.get(n, n) for n in record.measurement.unstable]
    if record.data:
        arrays = {}
        for key, place in record.data.arrays.items():
            kind, slash, text = key.partition("/")
            arrays[kind + slash + renamed.get(text, text)] = place
        record.data.arrays = arrays
