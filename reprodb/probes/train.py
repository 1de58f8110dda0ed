"""The `train` probe: many runs of a training case, and a few from a nudged start."""

from __future__ import annotations

import contextlib

from reprodb.errors import CaseError
from reprodb.probes.prober import Prober
from reprodb.probes.repeat import JITTER_RUNS, series_of
from reprodb.verdict.probes.finding import Finding
from reprodb.verdict.probes.train import inapplicable, judge


def probe(prober: Prober) -> Finding:
    steps = prober.record.rules.steps
    if skipped := inapplicable(steps):
        return skipped
    series = series_of(prober)
    nudged: list[float] = []
    with contextlib.suppress(CaseError), prober.run(prober.plain) as run:
        nudged = run.call.jittered_losses(runs=JITTER_RUNS)
    return judge(series, steps, nudged)
