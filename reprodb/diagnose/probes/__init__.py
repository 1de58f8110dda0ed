"""Questions about one case that need no golden."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reprodb.diagnose.probes import backends, batches, repeats
from reprodb.diagnose.probes.bench import SKIPPED, Bench, Finding, Options
from reprodb.errors import CaseError
from reprodb.records import ERROR
from reprodb.workflows.trial import Context, Job

__all__ = ["PROBES", "SKIPPED", "Finding", "Options", "probe"]

PROBES: dict[str, Callable[[Bench], Finding]] = {
    "repeat": repeats.repeat,
    "batch": batches.batch,
    "backend": backends.backend,
    "accumulate": batches.accumulate,
    "train": repeats.train,
}


def probe(context: Context, job: Job, names: Sequence[str], options: Options) -> list[Finding]:
    """Raises if the case itself does not run. A failure within one probe is that one's `error`."""
    bench, findings = Bench(context, job, options), []
    for name in (name for name in PROBES if name in names):
        try:
            finding = PROBES[name](bench)
        except CaseError as error:
            finding = Finding(ERROR, str(error))
        finding.name, finding.case = name, job.label
        findings.append(finding)
    return findings
