"""`check` in several interpreters and settings at once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from reprodb.config import Project
from reprodb.engine import assignments, jobs, parallel
from reprodb.engine.case_run import Context
from reprodb.engine.checking import check_case
from reprodb.engine.journal import Journal
from reprodb.engine.outcome import Report, failure
from reprodb.engine.shards import Shard
from reprodb.errors import ReprodbError
from reprodb.runner import Worker, interpreter
from reprodb.schema.records import Environment


@dataclass
class Request:
    """What is the same in every combination."""

    cases: Sequence[str] = ()
    device: str | None = None
    dtype: str | None = None
    full: bool = False
    bitwise: bool = False
    save: bool = False
    shard: Shard | None = None


@dataclass
class Combination:
    """One interpreter with one choice of settings, and what came of it."""

    python: str
    settings: assignments.Settings
    facts: Environment = field(default_factory=dict)
    report: Report = field(default_factory=lambda: Report([]))
    resumed: int = 0


def combinations(pythons: Sequence[str], typed: Sequence[str]) -> list[Combination]:
    paths = dict.fromkeys(map(interpreter, pythons)) or [interpreter(None)]
    return [Combination(path, chosen) for path in paths for chosen in assignments.expand(typed)]


def default_jobs(todo: Sequence[Combination], device: str | None) -> int:
    """As many as the cores can take. Workers on one accelerator would share its memory."""
    if device not in (None, "cpu"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, len(todo), 4)


def to_json(done: Sequence[Combination], shard: Shard | None) -> dict[str, Any]:
    """The document of `check`, with one entry of "cases" for each case in each combination."""
    left = {
        name: origin for combination in done for name, origin in combination.report.left.items()
    }
    document = Report(
        [o for combination in done for o in combination.report.outcomes], left, shard
    ).to_json()
    owners = [combination for combination in done for _ in combination.report.outcomes]
    for entry, combination in zip(document["cases"], owners, strict=True):
        entry.update(python=combination.python, settings=combination.settings)
    return {**document, "resumed": sum(combination.resumed for combination in done)}


class Matrix:
    def __init__(self, project: Project, request: Request, todo: Sequence[Combination]) -> None:
        self._project, self._request, self._combinations = project, request, todo
        command = [
            asdict(request),
            [(combination.python, combination.settings) for combination in todo],
        ]
        self._journal = Journal(project, command) if request.save else None
        self._stopped = threading.Event()
        self._workers: list[Worker] = []

    def run(
        self, at_once: int, finished: Callable[[Combination], None] = lambda combination: None
    ) -> None:
        """Fill in every report, calling `finished` in this thread as each one ends."""
        parallel.run(self._combinations, [self._check] * at_once, finished, self._cancel)
        if self._journal:
            self._journal.close()

    def _cancel(self) -> None:
        self._stopped.set()
        for worker in self._workers:
            worker.stop()

    def _check(self, combination: Combination) -> Combination:
        project = self._project
        worker = Worker(
            project.root, combination.python, timeout=project.timeout, settings=combination.settings
        )
        self._workers.append(worker)
        try:
            with worker:
                with worker.case():
                    combination.facts = worker.call(
                        "environment", device=self._request.device or "cpu"
                    )
                assignments.require_effect(combination.settings, combination.facts)
                self._cases(
                    combination, Context(project, worker, self._request.device, self._request.full)
                )
        except ReprodbError as error:  # the others may still run
            combination.report = Report(
                [*combination.report.outcomes, failure(combination.python, error)]
            )
        return combination

    def _cases(self, combination: Combination, context: Context) -> None:
        request, journal = self._request, self._journal
        plan = jobs.plan(context, request.cases, request.dtype, recording=False)
        plan = plan.within(request.shard, context, request.bitwise)
        where, save_to = (
            [combination.python, combination.settings, combination.facts],
            context.store if journal else None,
        )
        outcomes = list(plan.failures)
        combination.report = Report(outcomes, plan.left)
        for job in plan.jobs:
            if self._stopped.is_set():
                return
            outcome = journal.recall(context, where, job) if journal else None
            combination.resumed += outcome is not None
            if outcome is None:
                outcome = check_case(context, job, save_to=save_to)
                if journal and outcome.saved:
                    journal.note(where, job, outcome.saved)
            outcome.bitwise = request.bitwise
            outcomes.append(outcome)
