"""The atlas's answer for the cases that ran on another torch than their goldens."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from reprodb import environments
from reprodb.engine.outcome import Outcome
from reprodb.errors import ReprodbError
from reprodb.history.forecast import forecast
from reprodb.history.releases import Span
from reprodb.report import upgrade
from reprodb.report.sheet import Upgrade
from reprodb.schema.records import Record


def foretold(outcomes: Iterable[Outcome]) -> Iterator[Upgrade]:
    """One for each pair of versions. A downgrade crosses the same changes."""
    by_versions: dict[tuple[str, str], dict[str, list[Record]]] = defaultdict(dict)
    for outcome in outcomes:
        if outcome.golden and (actual := outcome.saved or outcome.actual):
            old, new = (str(record.environment.get("torch")) for record in (outcome.golden, actual))
            if environments.version(old).public != environments.version(new).public:
                by_versions[old, new][outcome.name] = [outcome.golden, actual]
    for (old, new), cases in by_versions.items():
        span = Span(*sorted(environments.version(release).release for release in (old, new)))
        try:
            yield upgrade.for_sheet(old, new, forecast(cases, span))
        except ReprodbError as error:
            yield Upgrade(old, new, str(error))
