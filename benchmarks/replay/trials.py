"""Recording at a commit's parent and checking at the commit, in a scratch project."""

from __future__ import annotations

import ast
import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.replay import clones, slips
from benchmarks.replay.clones import Files
from benchmarks.replay.repositories import Repository
from reprodb.config import Project
from reprodb.engine.check import check_case
from reprodb.engine.context import Context
from reprodb.engine.run import running
from reprodb.engine.side import Job, Side
from reprodb.errors import CaseError
from reprodb.goldens.record import record_case
from reprodb.runner import Worker
from reprodb.schema.records import ERROR
from reprodb.schema.tensor_ids import Kind

Row = dict[str, Any]

_KEPT = ("passed", "verdict", "cause", "function", "refactor", "message", "notes")


class Bench(contextlib.ExitStack):
    """The project is a git repository of its own, whose commits hold the cases as a user's do."""

    def __init__(self, repository: Repository, clone: Path, *, allow_refactors: bool) -> None:
        super().__init__()
        self._repository, self._clone = repository, clone
        self._case_file = repository.cases.read_text(encoding="utf-8")
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory())).resolve()
        self._root, self._golden = scratch / "project", scratch / "golden"
        self._root.mkdir()
        clones.git(self._root, "init", "--quiet")
        allow = ["refactor"] if allow_refactors else []
        self._project = Project(self._root, self._golden, allow=allow)
        self._written: Files = {}
        self._worker = self.enter_context(Worker(self._root, settings={"threads": 1}))

    @property
    def cases(self) -> list[str]:
        functions = [n for n in ast.parse(self._case_file).body if isinstance(n, ast.FunctionDef)]
        return [function.name for function in functions if not function.name.startswith("_")]

    def replay(self, commit: str, refactored: list[str]) -> dict[str, Row]:
        """Each case's check. Those in `refactored` are checked again with each slip."""
        shutil.rmtree(self._golden, ignore_errors=True)
        self._commit(f"{commit}^")
        unrecorded = {case: self._record(case) for case in self.cases}
        files = self._commit(commit)
        checks = {case: unrecorded[case] or self._check(case) for case in self.cases}
        for case in refactored:
            if "not run" not in checks[case]:
                checks[case]["slips"] = self._slips(case, files)
        return checks

    def _record(self, case: str) -> Row | None:
        outcome = record_case(self._context(), _job(case))
        if outcome.saved:
            return None
        return {"not run": f"at the parent: {_brief(outcome.comparison.message)}"}

    def _check(self, case: str) -> Row:
        outcome = check_case(self._context(), _job(case))
        if outcome.verdict == ERROR:
            try:
                self._outputs(case)
            except CaseError as error:  # any other error is reprodb's own, and counts against it
                return {"not run": f"at the commit: {_brief(str(error))}"}
        result = outcome.to_json()
        return {key: result[key] for key in _KEPT}

    def _slips(self, case: str, files: Files) -> dict[str, Row]:
        """Only those that move a bit of the commit's own output."""
        self._write(files)
        clean, checks = self._outputs(case), {}
        for name, edited in slips.planted(self._repository, files):
            self._write(edited)
            if self._outputs(case) != clean:
                checks[name] = self._check(case)
        return checks

    def _outputs(self, case: str) -> list[str]:
        with running(self._context(), Side(_job(case))) as run:
            tensors = run.record.tensors
        return [each.sha256 for name, each in tensors.items() if name.kind is Kind.OUTPUT]

    def _context(self) -> Context:
        """A new one each time, since it remembers the commit."""
        return Context(self._project, self._worker)

    def _commit(self, commit: str) -> Files:
        files = {**clones.files(self._repository, self._clone, commit), "cases.py": self._case_file}
        self._write(files)
        clones.git(self._root, "add", "--all", "--force")
        clones.git(self._root, "commit", "--quiet", "--allow-empty", "--message", commit)
        return files

    def _write(self, files: Files) -> None:
        """The worker compiles a project's files from their text, so no .pyc can go stale."""
        for path in self._written.keys() - files.keys():
            (self._root / path).unlink()
        for path, text in files.items():
            if text != self._written.get(path):
                (self._root / path).parent.mkdir(parents=True, exist_ok=True)
                (self._root / path).write_bytes(text.encode())
        self._written = files


def _job(case: str) -> Job:
    return Job(case, f"cases.py:{case}")


def _brief(message: str) -> str:
    return message.removeprefix("The case raised ").partition("\n")[0][:100]
