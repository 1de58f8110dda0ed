"""The `operators` probe: each operator against itself in float64."""

from __future__ import annotations

from typing import Any

from reprodb.diagnose import lone_side, repro
from reprodb.diagnose.probes.prober import SKIPPED, Finding, Prober, located
from reprodb.schema.records import CHANGED, ROUNDING
from reprodb.verdict.results import some

_SHOWN = 5  # operators that pass


def operators(prober: Prober) -> Finding:
    with prober.run(prober.plain) as run:
        found = run.call.audit(keep_call=prober.options.repro)
        faulty = [each for each in found["operators"] if not each["passed"]]
        worst = located(run, [dict(each) for each in found["operators"][: len(faulty) + _SHOWN]])
    facts: dict[str, Any] = {
        "calls": found["calls"],
        "audited": found["audited"],
        "least_accurate": worst,
        "not_audited": found["not_audited"],
    }
    if not worst:
        message = "No operator could be audited."
        if not found["not_audited"]:
            message = "No operator rounds to less than float64."
        return Finding(SKIPPED, message, facts=facts)
    if faulty:
        names = some(list(dict.fromkeys(each["name"] for each in faulty)))
        message = f"Less accurate than its conditioning excuses: {names}."
        finding = Finding(CHANGED, message, lone_side.advice(faulty[0]), facts)
    else:
        message = (
            f"{found['audited']:,} of {found['calls']:,} calls ran again in float64, and each is "
            "as accurate as its conditioning allows. The rest repeat those, or are listed."
        )
        finding = Finding(ROUNDING, message, facts=facts)
    if prober.options.repro:
        finding.repro, finding.repro_problem = repro.of_audit(found, prober.record.environment)
    return finding
