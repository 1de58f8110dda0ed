"""The report of a `check` that ran in several interpreters or settings."""

from __future__ import annotations

from collections.abc import Sequence

from reprodb.engine.matrix import Combination
from reprodb.report import terminal, text
from reprodb.schema.records import ERROR


def summary(combination: Combination) -> str:
    where = [f"torch {combination.facts['torch']}" if combination.facts else combination.python]
    where += [f"{name}={text.fact(value)}" for name, value in combination.settings.items()]
    counts = [f"{count} {verdict}" for verdict, count in combination.report.counts.items() if count]
    resumed = f" ({combination.resumed} saved earlier)" if combination.resumed else ""
    return text.safe(f"{' '.join(where)}: {', '.join(counts) or 'nothing to run'}{resumed}")


def render(done: Sequence[Combination], verbose: bool) -> list[str]:
    """A line for each combination, and under it whatever did not pass."""
    lines = []
    for combination in done:
        lines.append(summary(combination))
        for outcome in combination.report.outcomes:
            if verbose or outcome.verdict == ERROR:
                lines += [f"  {line}" for line in terminal.case(outcome, verbose)]
            elif outcome.exit_code:
                lines.append(f"  {terminal.headline(outcome)}")
    saved = sum(
        outcome.saved is not None for combination in done for outcome in combination.report.outcomes
    )
    if saved:
        lines += ["", f"Saved {text.plural(saved, 'run')}. `reprodb breaks` compares them."]
    return lines
