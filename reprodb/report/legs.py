"""The report of a `check` that ran in several interpreters or settings."""

from __future__ import annotations

from collections.abc import Sequence

from reprodb.records import ERROR
from reprodb.report import terminal, text
from reprodb.workflows.matrix import Leg


def summary(leg: Leg) -> str:
    where = [f"torch {leg.facts['torch']}" if leg.facts else leg.python]
    where += [f"{name}={text.fact(value)}" for name, value in leg.settings.items()]
    counts = [f"{count} {verdict}" for verdict, count in leg.report.counts.items() if count]
    resumed = f" ({leg.resumed} saved earlier)" if leg.resumed else ""
    return text.safe(f"{' '.join(where)}: {', '.join(counts) or 'nothing to run'}{resumed}")


def render(done: Sequence[Leg], verbose: bool) -> list[str]:
    """A line for each leg, and under it whatever did not pass."""
    lines = []
    for leg in done:
        lines.append(summary(leg))
        for outcome in leg.report.outcomes:
            if verbose or outcome.verdict == ERROR:
                lines += [f"  {line}" for line in terminal.case(outcome, verbose)]
            elif outcome.exit_code:
                lines.append(f"  {terminal.headline(outcome)}")
    saved = sum(outcome.saved is not None for leg in done for outcome in leg.report.outcomes)
    if saved:
        lines += ["", f"Saved {text.plural(saved, 'run')}. `reprodb breaks` compares them."]
    return lines
