"""Commits as candidates for bisect."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

from reprodb.diagnose.bisecting.candidates import Candidate
from reprodb.engine import checkout
from reprodb.engine.checkout import Setup
from reprodb.engine.context import Job
from reprodb.errors import ReprodbError
from reprodb.git import Repository
from reprodb.schema.case_names import split_target


def _resolve(git: Repository, name: str) -> str:
    if commit := git.ask("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"):
        return commit
    raise ReprodbError(
        f"There is no commit {name!r}. In a shallow clone, run `git fetch --unshallow` first."
    )


def _line(git: Repository, text: str) -> list[str]:
    """Oldest first, following first parents: a merged branch is one step."""
    start, dots, end = text.partition("..")
    if not (start and dots) or end.startswith("."):
        raise ReprodbError(f"Cannot read the range {text!r}. Write it as v1.2..HEAD.")
    old, new = _resolve(git, start), _resolve(git, end or "HEAD")
    if old == new or git.text("rev-list", "-1", f"{new}..{old}"):
        raise ReprodbError(f"{start} does not come before {end or 'HEAD'}. Name an ancestor first.")
    later = git.text("rev-list", "--first-parent", "--reverse", f"{old}..{new}").split()
    # If `old` is on a merged branch, the commits before that merge lack its changes.
    descendants = set(git.text("rev-list", "--ancestry-path", f"{old}..{new}").split())
    return [old, *(commit for commit in later if commit in descendants)]


def line_up(root: Path, text: str, python: str | None, job: Job) -> list[Candidate]:
    git = checkout.repository(root)
    if not git.ask("rev-parse", "--show-toplevel"):
        raise ReprodbError(f"--commits needs git and a repository, and found none at {root}.")
    line = _line(git, text)
    lent = None if job.script else _never_committed(git, job.target, line[-1])

    @contextlib.contextmanager
    def prepared(commit: str) -> Iterator[Setup]:
        with checkout.at_commit(root, commit, python, lend=bool(job.script)) as setup:
            if lent:
                (setup.root / lent).parent.mkdir(parents=True, exist_ok=True)
                (setup.root / lent).unlink(missing_ok=True)
                shutil.copyfile(root / lent, setup.root / lent)
            yield setup

    return [Candidate(commit[:8], functools.partial(prepared, commit), commit) for commit in line]


def _never_committed(git: Repository, target: str, newest: str) -> str | None:
    """A case file written for this search, which every commit then borrows."""
    root, file = git.path, split_target(target)[0]
    if not (root / file).is_file():
        return None
    if root not in (root / file).resolve().parents:
        raise ReprodbError(f"{file} lies outside {root}. Move it inside; it need not be committed.")
    return None if git.text("ls-tree", "--name-only", newest, "--", file) else file
