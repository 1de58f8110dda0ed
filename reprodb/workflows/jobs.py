"""From what the user typed or configured to the cases to run."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from reprodb.errors import CaseError, ReprodbError, suggest
from reprodb.records import split_target, split_variant
from reprodb.store import lineage
from reprodb.workflows.outcome import Outcome, failure
from reprodb.workflows.trial import Context, Job


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    failures: list[Outcome] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # cases that only their own caller can run


def _functions(context: Context, target: str) -> list[dict[str, str]]:
    with context.runner.case():
        found: list[dict[str, str]] = context.runner.call("discover", target=target)
    return found


def _clash(name: str, one: str, other: str) -> ReprodbError:
    return ReprodbError(
        f"Two cases are named {name}: {one} and {other}. Rename one of the functions."
    )


def discover(context: Context, targets: Iterable[str]) -> Plan:
    plan = Plan()
    seen: dict[str, dict[str, str]] = {}
    for target in targets:
        try:
            functions = _functions(context, target)
        except CaseError as error:
            plan.failures.append(failure(split_target(target)[1] or target, error, target))
            continue
        for function in functions:
            name, first = function["name"], seen.setdefault(function["name"], function)
            if first is function:
                plan.jobs.append(Job(name, function["target"]))
            elif first["file"] != function["file"]:
                plan.jobs = [job for job in plan.jobs if job.name != name]
                plan.failures.append(
                    failure(name, _clash(name, first["target"], function["target"]))
                )
    return plan


def _recorded(context: Context) -> list[Job]:
    """A job for each case that has goldens, or should have but for damage."""
    jobs = []
    for case in context.store.cases():
        found = lineage.read(context.project, case)
        if found.baselines or found.damaged:
            latest = next(iter(found.goldens or found.records), None)
            name, dtype = split_variant(case)
            jobs.append(
                Job(
                    name,
                    latest.target if latest else "",
                    dtype,
                    latest.origin if latest else "target",
                )
            )
    return jobs


def _is_target(word: str) -> bool:
    return "::" not in word and (":" in word or word.lower().endswith(".py"))


def plan(context: Context, words: Sequence[str], dtype: str | None, *, recording: bool) -> Plan:
    """`words` are targets, or names or patterns of cases; none means all.

    Without `dtype`, a case stands for each variant of it that has a golden.
    """
    project, recorded = context.project, _recorded(context)
    labels = {label for job in recorded for label in (job.name, job.label)}
    typed = [w for w in words if w not in labels and (_is_target(w) or (recording and "." in w))]
    names = [word for word in words if word not in typed]
    result = discover(context, map(project.target, typed))
    wanted = [job.name for job in result.jobs]
    if names or not typed:
        configured = discover(context, project.targets)
        candidates = {job.name: job for job in (*recorded, *configured.jobs)}
        broken = {outcome.name for outcome in configured.failures}
        broken |= {j.name for j in recorded if split_target(j.target)[0] in broken}
        for word in names or ["*"]:
            matches = _matching(word, [*candidates, *labels, *broken])
            if not matches and names and not broken:
                if not (recording and word.isidentifier() and _importable(context, word, result)):
                    raise ReprodbError(
                        f"There is no case {word!r}. {suggest(word, [*candidates, *labels])} "
                        "`reprodb list` shows what is recorded."
                    )
                matches = [job.name for job in result.jobs]
            wanted += matches
        chosen = (
            {split_variant(label)[0] for label in wanted} - broken - {j.name for j in result.jobs}
        )
        result.jobs += [job for name, job in candidates.items() if name in chosen]
        if not names or set(wanted) & broken or not wanted:
            result.failures += configured.failures
    jobs, result.jobs = result.jobs, []
    for job in jobs:
        variants = [known for known in recorded if known.name == job.name]
        if job.origin != "target":
            result.left[job.label] = job.origin
        elif (clash := _moved_or_clashing(context, job, variants)) is not None:
            result.failures.append(failure(job.name, clash, job.target))
        else:
            kinds = _dtypes(job, variants, wanted, dtype, plain=recording and bool(typed))
            result.jobs += [dataclasses.replace(job, dtype=kind) for kind in kinds]
    if not (result.jobs or result.failures or result.left):
        raise ReprodbError(
            f"There are no goldens in {project.golden} and no targets under [tool.reprodb]. "
            "Start with `reprodb record cases.py`."
        )
    return result


def _matching(word: str, labels: list[str]) -> list[str]:
    exact = [label for label in labels if label == word]
    return exact or [label for label in labels if fnmatch.fnmatchcase(label.lower(), word.lower())]


def _importable(context: Context, module: str, into: Plan) -> bool:
    found = discover(context, [module])
    into.jobs += found.jobs
    return bool(found.jobs)


def _dtypes(
    job: Job, variants: list[Job], wanted: list[str], dtype: str | None, plain: bool
) -> list[str | None]:
    if dtype or plain:
        return [dtype]
    if job.name not in wanted:
        return [known.dtype for known in variants if known.label in wanted]
    return [known.dtype for known in variants] or [None]


def _moved_or_clashing(context: Context, job: Job, variants: list[Job]) -> ReprodbError | None:
    """A golden follows its function to a new file, unless the old one still defines it."""
    for target in {known.target for known in variants if known.origin == "target"} - {
        job.target,
        "",
    }:
        try:
            (old,), (new,) = _functions(context, target), _functions(context, job.target)
        except CaseError:
            continue
        if old["file"] != new["file"]:
            return _clash(job.name, target, job.target)
    return None
