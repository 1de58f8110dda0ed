"""Asking the rule, and fetching the evidence that its judges ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import get_args

from reprodb.engine.run import Run
from reprodb.schema.calls import Step
from reprodb.schema.records import Record, Tolerance
from reprodb.schema.terms import ALL, Terms
from reprodb.verdict import rule
from reprodb.verdict.results import Comparison


def settle(
    measure: Callable[[Sequence[Step]], tuple[Record, Record]],
    tolerances: Sequence[Tolerance],
    command: str = "",
    terms: Terms = ALL,
) -> Comparison:
    """Take each step that a judge asks for, until one answers. `measure` gets the steps so far."""
    taken: list[Step] = []
    while True:
        obtainable = [step for step in get_args(Step) if step not in taken]
        answer = rule.judge(*measure(taken), tolerances, obtainable, command, terms)
        if isinstance(answer, Comparison):
            return answer
        taken.append(answer)


def by_name(old: Record, new: Run, terms: Terms, command: str = "check") -> Comparison:
    """The verdict on a run as it stands. A golden is loaded only if its hashes fall short."""
    context = new.context
    if rule.settled_by_hashes(old, new.record, terms):
        context.store.check_data(old)
        return rule.compare(old, new.record, terms=terms)
    loaded = context.store.load(old)

    def measure(steps: Sequence[Step]) -> tuple[Record, Record]:
        return loaded, new.beside(loaded, steps) if steps else new.record

    return settle(measure, context.project.tolerances(loaded.case), command, terms)
