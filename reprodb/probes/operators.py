"""The `operators` probe: each operator against itself in float64."""

from __future__ import annotations

from reprodb.diagnose.explain import repro
from reprodb.probes.prober import Prober, located
from reprodb.verdict.probes.finding import Finding
from reprodb.verdict.probes.operators import judge, least_accurate


def probe(prober: Prober) -> Finding:
    with prober.run(prober.plain) as run:
        audit = run.call.audit(keep_call=prober.options.repro)
        listed = located(run, least_accurate(audit))
    finding = judge(audit, listed)
    if prober.options.repro and listed:
        finding.repro, finding.repro_problem = repro.of_audit(audit, prober.record.environment)
    return finding
