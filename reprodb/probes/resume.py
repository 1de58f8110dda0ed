"""The `resume` probe: a run that is stopped, saved and loaded, against one that is not."""

from __future__ import annotations

import dataclasses

from reprodb.engine import command_variables
from reprodb.engine.side import Place, Side
from reprodb.errors import CaseError
from reprodb.probes.prober import Prober
from reprodb.verdict.probes.finding import Finding
from reprodb.verdict.probes.resume import inapplicable, judge, may_be_noise, without_checkpoint


def probe(prober: Prober) -> Finding:
    script, command, steps = prober.job.script, prober.options.resume, prober.record.rules.steps
    if skipped := inapplicable(steps, is_script=bool(script), has_command=bool(command)):
        return skipped
    side = prober.plain
    if prober.has_own_save:  # which may write anywhere
        if prober.job.case is not None:
            raise CaseError('A case with its own "save" needs a process of its own.')
        side = Side(prober.job, Place(apart=True, guarded=True))
    with prober.run(side) as run, command_variables.hiding(command):
        if script and command:
            found = run.call.resumed_script(dataclasses.asdict(command_variables.expanded(command)))
        else:
            found = run.call.resumed_case()
    if found is None:
        return without_checkpoint(steps)
    repeats = None
    if may_be_noise(found):
        measurement = prober.measured(prober.plain, "repeat").measurement
        repeats = bool(measurement and measurement.repeats)
    return judge(found, repeats)
