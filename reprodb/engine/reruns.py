"""Running a case again: here, or in an environment that stands in for its golden's."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from reprodb.engine import checkout
from reprodb.engine.case_run import CaseRun
from reprodb.engine.context import Context, Job
from reprodb.runner import Worker
from reprodb.schema.records import Fact
from reprodb.schema.settings import at_start


@contextlib.contextmanager
def running(
    context: Context,
    job: Job,
    settings: dict[str, Fact] | None = None,
    *,
    python: str | None = None,
    commit: str | None = None,
    apart: bool = False,
) -> Iterator[CaseRun]:
    """In the context's own runner if that can do it, unless `apart`; else in a new process."""
    settings, project = {**context.settings, **(settings or {})}, context.project
    with contextlib.ExitStack() as stack:
        if apart or python or commit or any(map(at_start, settings)):
            setup = checkout.Setup(project.root, python or getattr(context.runner, "python", None))
            if commit:
                setup = stack.enter_context(
                    checkout.at_commit(project.root, commit, setup.python, lend=bool(job.script))
                )
            worker = Worker(setup.root, setup.python, project.timeout, setup.settings | settings)
            context = dataclasses.replace(context, runner=stack.enter_context(worker), settings={})
        else:
            context = dataclasses.replace(context, settings=settings)
        stack.enter_context(context.runner.case(job.ranks))
        yield CaseRun(context, job)
