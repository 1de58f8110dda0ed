"""What to say of a case that ran on several ranks."""

from __future__ import annotations

from reprodb.schema.records import OF_RANK, Record
from reprodb.verdict.results import some


def disagreement(record: Record, known: Record | None = None) -> list[str]:
    """A sentence on the tensors that should be alike on all ranks and, newly, are not."""
    apart = [n for n in record.tensors if OF_RANK in n and not (known and n in known.tensors)]
    names = list(dict.fromkeys(name.partition(OF_RANK)[0] for name in apart))
    if gradients := [name for name in names if name.startswith(("grad.", "param."))]:
        return [f"The ranks disagree on {some(gradients)}. Is an all-reduce or a wrapper missing?"]
    if names:
        return [
            f"Each rank has its own {some(names)}, so other world sizes will not match. Return "
            "sharded outputs as DTensors (use_local_output=False), and use SyncBatchNorm."
        ]
    return []


def notes(golden: Record, actual: Record) -> list[str]:
    """For a comparison that did not pass."""
    found = disagreement(actual, golden)
    if golden.environment.get("world_size") != actual.environment.get("world_size"):
        found.append(
            "The world size differs, and the case may depend on how its batch is split: by "
            "dropout, batch norm, a loss or scalar that is not a mean, or a sharded output. If "
            "that is meant, accept it with --here."
        )
    return found
