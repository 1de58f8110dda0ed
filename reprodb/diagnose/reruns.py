"""Running a case again: here, or in an environment that stands in for its golden's."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprodb.diagnose.restoring import Settings, at_start
from reprodb.engine.case_run import CaseRun, Context, Job
from reprodb.git import GitError, Repository
from reprodb.runner import Worker
from reprodb.schema.records import Record


@dataclass
class Run:
    """A case that has run, and can be asked about."""

    context: Context
    case_run: CaseRun

    def ask(self, question: str, **arguments: Any) -> Any:
        return self.context.runner.call("diagnose", question=question, **arguments)

    def traced(self) -> Record:
        record = self.case_run.measured("witness")
        return dataclasses.replace(record, arrays={**record.arrays, **self.ask("trace")})


@contextlib.contextmanager
def running(
    context: Context,
    job: Job,
    settings: Settings | None = None,
    *,
    python: str | None = None,
    root: Path | None = None,
    apart: bool = False,
) -> Iterator[Run]:
    """In the context's own runner if that can do it, unless `apart`; else in a new process."""
    settings = {**context.settings, **(settings or {})}
    with contextlib.ExitStack() as stack:
        if apart or python or root or any(map(at_start, settings)):
            worker = Worker(
                root or context.project.root,
                python or getattr(context.runner, "python", None),
                timeout=context.project.timeout,
                settings=settings,
            )
            context = dataclasses.replace(context, runner=stack.enter_context(worker), settings={})
        else:
            context = dataclasses.replace(context, settings=settings)
        stack.enter_context(context.runner.case())
        yield Run(context, CaseRun(context, job))


@contextlib.contextmanager
def checkout(root: Path, commit: str) -> Iterator[Path | None]:
    """The project as of a commit, in a temporary folder. The repository is only read."""
    if not re.fullmatch(r"[0-9a-f]{40,64}|HEAD", commit):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="reprodb-") as folder:
        yield _exported(root, commit, Path(folder))


def _exported(root: Path, commit: str, folder: Path) -> Path | None:
    git = Repository(root, {"GIT_INDEX_FILE": str(folder / "index")})
    try:
        git.run("read-tree", commit)
        git.run("checkout-index", "--all", f"--prefix={folder.as_posix()}/tree/")
        exported = folder / "tree" / git.text("rev-parse", "--show-prefix")
    except GitError:
        return None
    return exported if exported.is_dir() else None
