"""One point on the line that is searched, and the case to run there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprodb.config import Project
from reprodb.engine import jobs, lineage
from reprodb.engine.case_run import Context, Job
from reprodb.errors import ReprodbError, StoreError
from reprodb.runner import Worker, interpreter
from reprodb.schema.records import Fact, split_target, split_variant, variant
from reprodb.store import manifest
from reprodb.store.folder import Store


@dataclass
class Setup:
    root: Path
    python: str | None
    settings: dict[str, Fact] = field(default_factory=dict)


@dataclass
class Candidate:
    label: str
    prepare: Callable[[], Setup]  # called before each run; a ReprodbError skips the candidate
    commit: str | None = None


def at_interpreter(root: Path, python: str) -> Candidate:
    path = interpreter(python)
    return Candidate(python, lambda: Setup(root, path))


def find_job(project: Project, word: str, dtype: str | None, pythons: Sequence[str]) -> Job:
    """The one case that `word` names. It needs no golden."""
    job = _named(project, word, dtype, pythons)
    sizes = (jobs.ranks_of(lineage.read(project, name)) for name in (job.label, job.name))
    job.ranks = next(filter(None, sizes), None)
    return job


def _named(project: Project, word: str, dtype: str | None, pythons: Sequence[str]) -> Job:
    name, suffix = split_variant(word)
    dtype, store = dtype or suffix, Store(project.golden)
    if function := split_target(name)[1]:
        return Job(function, project.target(name), dtype)
    if not project.targets:  # which would know better than a record where the case is now
        for folder in map(store.folder, (variant(name, dtype), name)):
            if job := _recorded(store, folder, name, dtype):
                return job
    with Worker(project.root, pythons[-1] if pythons else None, timeout=project.timeout) as worker:
        plan = jobs.plan(Context(project, worker), [name], dtype, recording=False)
    names = {job.name: job for job in plan.jobs}
    if len(names) == 1:
        job = names.popitem()[1]
        return Job(job.name, job.target, dtype)
    if names:
        raise ReprodbError(f"{word} means {len(names)} cases. Name one, such as {min(names)}.")
    if plan.failures:
        raise ReprodbError(plan.failures[0].comparison.message, plan.failures[0].details)
    raise ReprodbError(
        f"{word} was recorded from pytest or Python, so only that code can run it. Give bisect a "
        "function that builds the case, as in cases.py:classifier."
    )


def _recorded(store: Store, folder: Path, name: str, dtype: str | None) -> Job | None:
    try:
        records = [manifest.read(path) for path in store.manifests(folder)]
    except StoreError:
        return None
    usable = [record for record in records if record.origin == "target" and record.target]
    latest = max(usable, key=lambda record: record.provenance.time, default=None)
    return Job(name, latest.target, dtype) if latest else None
