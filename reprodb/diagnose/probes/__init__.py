"""Questions about one case that need no golden."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from reprodb.diagnose.probes import audits, backends, batches, gradients, repeats, resumption
from reprodb.diagnose.probes.prober import SKIPPED, Finding, Options, Prober
from reprodb.engine.context import Context
from reprodb.engine.side import Job
from reprodb.errors import CaseError
from reprodb.schema.records import ERROR

__all__ = ["PROBES", "SKIPPED", "Finding", "Options", "each", "probe"]

PROBES: dict[str, Callable[[Prober], Finding]] = {
    "repeat": repeats.repeat,
    "batch": batches.batch,
    "backend": backends.backend,
    "accumulate": batches.accumulate,
    "train": repeats.train,
    "gradient": gradients.gradient,
    "resume": resumption.resume,
    "operators": audits.operators,
}


def probe(context: Context, job: Job, names: Sequence[str], options: Options) -> Iterator[Finding]:
    """Raises if the case itself does not run. A failure within one probe is that one's `error`."""
    prober = Prober(context, job, options)
    for name in (name for name in PROBES if name in names):
        try:
            finding = PROBES[name](prober)
        except CaseError as error:
            finding = Finding(ERROR, str(error))
        finding.name, finding.case = name, job.label
        yield finding


def each(
    context: Context, jobs: Sequence[Job], names: Sequence[str], options: Options
) -> Iterator[Finding]:
    """Findings as they are made. Among several cases, one that does not run stops no other."""
    for job in jobs:
        try:
            yield from probe(context, job, names, options)
        except CaseError as error:
            if len(jobs) == 1:
                raise
            yield from (Finding(ERROR, str(error), name=name, case=job.label) for name in names)
