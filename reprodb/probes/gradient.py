"""The `gradient` probe: the float64 gradient against finite differences."""

from __future__ import annotations

from reprodb.errors import Aborted, CaseError
from reprodb.probes.prober import Prober, located
from reprodb.verdict.probes.finding import Finding
from reprodb.verdict.probes.gradient import departures, inapplicable, judge, without_float64


def probe(prober: Prober) -> Finding:
    has_ranks = "world_size" in prober.record.environment
    if skipped := inapplicable(has_ranks=has_ranks, is_script=bool(prober.job.script)):
        return skipped
    with prober.run(prober.side({})) as run:
        try:
            found = run.call.check_gradient()
        except Aborted:
            raise
        except CaseError as error:
            return without_float64(str(error))
        listed = located(run, departures(found))
    return judge(found, listed)
