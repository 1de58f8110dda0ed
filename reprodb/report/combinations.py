"""The report of a `check` that ran in several interpreters or settings."""

from __future__ import annotations

from collections.abc import Sequence

from reprodb.engine.matrix import Combination
from reprodb.report import terminal, text
from reprodb.schema.records import ERROR


def summary(combo: Combination) -> str:
    where = [f"torch {combo.facts['torch']}" if combo.facts else str(combo.place.python)]
    where += [f"{name}={text.fact(value)}" for name, value in combo.place.settings.items()]
    resumed = f" ({combo.resumed} saved earlier)" if combo.resumed else ""
    return text.safe(
        f"{' '.join(where)}: {text.tally(combo.report.counts) or 'nothing to run'}{resumed}"
    )


def render(done: Sequence[Combination], verbose: bool) -> list[str]:
    """A line for each combination, and under it whatever did not pass."""
    lines = []
    for combo in done:
        lines.append(summary(combo))
        for outcome in combo.report.outcomes:
            if verbose or outcome.verdict == ERROR:
                lines += [f"  {line}" for line in terminal.case(outcome, verbose)]
            elif outcome.exit_code:
                lines.append(f"  {terminal.headline(outcome)}")
    saved = sum(outcome.saved is not None for combo in done for outcome in combo.report.outcomes)
    if saved:
        lines += ["", f"Saved {text.plural(saved, 'run')}. `reprodb breaks` compares them."]
    return lines
