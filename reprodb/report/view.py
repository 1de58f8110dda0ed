"""An outcome in the words of the terminal report, for a sheet."""

from __future__ import annotations

import dataclasses

import click

from reprodb import environments
from reprodb.engine.outcome import Outcome
from reprodb.report import terminal, text
from reprodb.report.sheet import Entry
from reprodb.schema.records import IDENTICAL
from reprodb.verdict.results import some

_TENSORS = 8


def entry(outcome: Outcome) -> Entry:
    comparison, golden = outcome.comparison, outcome.golden
    headline = terminal.headline(dataclasses.replace(outcome, name="", action=None))
    made = Entry(
        outcome.name,
        outcome.verdict,
        action=outcome.action or "",
        summary=click.unstyle(headline).removeprefix(outcome.verdict).strip(),
        message=comparison.message,
        printed=outcome.details,
        acceptable=outcome.saved is not None,
    )
    for key, (old, new) in environments.principal(outcome.environment_changes).items():
        made.environment.append((key, text.fact(old), text.fact(new)))
    if golden and outcome.actual:
        why = outcome.why and f", {outcome.why}"
        made.facts.append(("Golden", f"{golden.id}, recorded {text.origin(golden)}{why}"))
        if outcome.verdict != IDENTICAL:
            edited = outcome.source_changes
            made.facts.append(("Source", f"{some(edited)} edited" if edited else "unchanged"))
    if comparison.first_step:
        made.facts.append(("Training", f"the loss first parts at step {comparison.first_step}"))
    made.facts += [("Decisions", terminal.decision(d)) for d in comparison.decisions if d.flipped]
    made.facts += [("Note", note) for note in comparison.notes]
    made.facts += [("Warning", warning) for warning in outcome.warnings]
    if rows := [terminal.tensor_row(result) for result in terminal.worst(outcome)[:_TENSORS]]:
        made.tensors = [list(terminal.TENSOR_HEADER), *rows]
    if outcome.action and (record := outcome.actual or golden):
        made.facts.insert(0, ("Environment", environments.label(record.environment)))
        if not (golden and outcome.actual):
            made.verdict = made.summary = ""  # nothing was compared
    return made
