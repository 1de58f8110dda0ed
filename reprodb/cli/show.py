"""reprodb show"""

from __future__ import annotations

from typing import Any

import click

from reprodb import config, environments
from reprodb.cli import options
from reprodb.compare.noise import NoiseModel, digits
from reprodb.records import Record
from reprodb.report import text
from reprodb.store.folder import Store
from reprodb.workflows.outcome import describe
from reprodb.workflows.upkeep import find_record

_ROWS = 20


def _tensors(record: Record) -> list[dict[str, Any]]:
    kept, far = record.data.arrays if record.data else {}, set(NoiseModel(record).far_tensors())
    return [
        {
            "name": name,
            **{
                key: getattr(found, key)
                for key in ("dtype", "shape", "sha256", "norm", "nan", "inf")
            },
            "digits": digits(found),
            "far_from_witness": name in far,
            "stored": "values" if f"values/{name}" in kept else "sketch",
        }
        for name, found in record.tensors.items()
    ]


def _row(tensor: dict[str, Any]) -> list[object]:
    remarks = [
        f"{tensor[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "Inf")) if tensor[key]
    ]
    remarks += ["far from witness"] * tensor["far_from_witness"]
    return [
        tensor["name"],
        tensor["dtype"],
        "x".join(map(str, tensor["shape"])) or "scalar",
        text.number(tensor["norm"]),
        "-" if tensor["digits"] is None else tensor["digits"],
        tensor["stored"],
        ", ".join(remarks),
    ]


@click.command("show")
@click.argument("name", metavar="CASE_OR_ID")
@options.golden
@options.verbose
@options.as_json
def command(name: str, golden: str | None, verbose: bool, as_json: bool) -> None:
    """Show a case's baseline, or any record by its id.

    "digits" is how many decimal digits of a tensor agree with the same case in float64.

    \b
    Example:
      reprodb show classifier
    """
    project = config.load(golden)
    record = find_record(project, name)
    tensors = _tensors(record)
    history = sorted(Store(project.golden).records(record.case), key=lambda r: r.provenance.time)
    if as_json:
        options.echo_json(
            {
                "name": record.case,
                "target": record.target,
                **describe(record),
                "environment": record.environment,
                "tensors": tensors,
                "records": [describe(other) for other in history],
            }
        )
        return
    lines = [f"{text.safe(record.case)}  {record.kind} {record.id} ({text.origin(record)})"]
    lines += text.wrap(record.target, label="target")
    lines += text.wrap(environments.label(record.environment), label="environment")
    if verbose:
        facts = [(key, text.fact(v)) for key, v in record.environment.items() if v is not None]
        lines += ["", *text.table(("fact", "value"), facts, "  ")]
    shown = tensors if verbose else tensors[:_ROWS]
    header = ("tensor", "dtype", "shape", "norm", "digits", "stored", "")
    lines += ["", *text.table(header, [_row(tensor) for tensor in shown], "  ")]
    if len(shown) < len(tensors):
        lines.append(f"  {len(tensors) - len(shown):,} more with --verbose")
    rows = [
        (r.id, r.role or r.kind, text.origin(r), environments.label(r.environment), r.verdict)
        for r in (history if verbose else history[-_ROWS:])
    ]
    lines += ["", *text.table(("record", "saved as", "when", "environment", "verdict"), rows, "  ")]
    options.echo_lines(lines)
