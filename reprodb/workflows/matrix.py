"""`check` in several interpreters and settings at once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from reprodb.config import Project
from reprodb.errors import ReprodbError
from reprodb.records import Environment
from reprodb.runner import Worker, interpreter
from reprodb.shards import Shard
from reprodb.workflows import jobs, parallel, settings
from reprodb.workflows.checking import check_case
from reprodb.workflows.journal import Journal
from reprodb.workflows.outcome import Report, failure
from reprodb.workflows.trial import Context


@dataclass
class Request:
    """What is the same in every leg."""

    cases: Sequence[str] = ()
    device: str | None = None
    dtype: str | None = None
    full: bool = False
    bitwise: bool = False
    save: bool = False
    shard: Shard | None = None


@dataclass
class Leg:
    """One interpreter with one choice of settings, and what came of it."""

    python: str
    settings: settings.Settings
    facts: Environment = field(default_factory=dict)
    report: Report = field(default_factory=lambda: Report([]))
    resumed: int = 0


def legs(pythons: Sequence[str], assignments: Sequence[str]) -> list[Leg]:
    paths = dict.fromkeys(map(interpreter, pythons)) or [interpreter(None)]
    return [Leg(path, chosen) for path in paths for chosen in settings.expand(assignments)]


def default_jobs(todo: Sequence[Leg], device: str | None) -> int:
    """As many as the cores can take. Legs that share an accelerator would share its memory."""
    if device not in (None, "cpu"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, len(todo), 4)


def to_json(done: Sequence[Leg], shard: Shard | None) -> dict[str, Any]:
    """The document of `check`, with one entry of "cases" for each case in each leg."""
    left = {name: origin for leg in done for name, origin in leg.report.left.items()}
    document = Report([o for leg in done for o in leg.report.outcomes], left, shard).to_json()
    owners = [leg for leg in done for _ in leg.report.outcomes]
    for entry, leg in zip(document["cases"], owners, strict=True):
        entry.update(python=leg.python, settings=leg.settings)
    return {**document, "resumed": sum(leg.resumed for leg in done)}


class Matrix:
    def __init__(self, project: Project, request: Request, todo: Sequence[Leg]) -> None:
        self._project, self._request, self._legs = project, request, todo
        command = [asdict(request), [(leg.python, leg.settings) for leg in todo]]
        self._journal = Journal(project, command) if request.save else None
        self._stopped = threading.Event()
        self._workers: list[Worker] = []

    def run(self, at_once: int, finished: Callable[[Leg], None] = lambda leg: None) -> None:
        """Fill in every leg's report, calling `finished` in this thread as each one ends."""
        parallel.run(self._legs, [self._check] * at_once, finished, self._cancel)
        if self._journal:
            self._journal.close()

    def _cancel(self) -> None:
        self._stopped.set()
        for worker in self._workers:
            worker.stop()

    def _check(self, leg: Leg) -> Leg:
        project = self._project
        worker = Worker(project.root, leg.python, timeout=project.timeout, settings=leg.settings)
        self._workers.append(worker)
        try:
            with worker:
                with worker.case():
                    leg.facts = worker.call("environment", device=self._request.device or "cpu")
                settings.require_effect(leg.settings, leg.facts)
                self._cases(leg, Context(project, worker, self._request.device, self._request.full))
        except ReprodbError as error:  # the other legs may still run
            leg.report = Report([*leg.report.outcomes, failure(leg.python, error)])
        return leg

    def _cases(self, leg: Leg, context: Context) -> None:
        request, journal = self._request, self._journal
        plan = jobs.plan(context, request.cases, request.dtype, recording=False)
        plan = plan.within(request.shard, context, request.bitwise)
        where, save_to = [leg.python, leg.settings, leg.facts], context.store if journal else None
        outcomes = list(plan.failures)
        leg.report = Report(outcomes, plan.left)
        for job in plan.jobs:
            if self._stopped.is_set():
                return
            outcome = journal.recall(context, where, job) if journal else None
            leg.resumed += outcome is not None
            if outcome is None:
                outcome = check_case(context, job, save_to=save_to)
                if journal and outcome.saved:
                    journal.note(where, job, outcome.saved)
            outcome.bitwise = request.bitwise
            outcomes.append(outcome)
