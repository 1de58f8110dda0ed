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
from reprodb.errors import ReprodbError
from reprodb.schema.case_names import split_target


def _git(folder: Path, *arguments: str) -> str:
    return checkout.repository(folder).text(*arguments)


def _resolve(top: Path, name: str) -> str:
    try:
        return _git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except ReprodbError:
        raise ReprodbError(
            f"There is no commit {name!r}. In a shallow clone, run `git fetch --unshallow` first."
        ) from None


def _line(top: Path, text: str) -> list[str]:
    """Oldest first, following first parents: a merged branch is one step."""
    start, dots, end = text.partition("..")
    if not (start and dots) or end.startswith("."):
        raise ReprodbError(f"Cannot read the range {text!r}. Write it as v1.2..HEAD.")
    old, new = _resolve(top, start), _resolve(top, end or "HEAD")
    if old == new or _git(top, "rev-list", "-1", f"{new}..{old}"):
        raise ReprodbError(f"{start} does not come before {end or 'HEAD'}. Name an ancestor first.")
    later = _git(top, "rev-list", "--first-parent", "--reverse", f"{old}..{new}").split()
    # If `old` is on a merged branch, the commits before that merge lack its changes.
    descendants = set(_git(top, "rev-list", "--ancestry-path", f"{old}..{new}").split())
    return [old, *(commit for commit in later if commit in descendants)]


def line_up(root: Path, text: str, python: str | None, target: str) -> list[Candidate]:
    try:
        top = Path(_git(root, "rev-parse", "--show-toplevel")).resolve()
    except ReprodbError as error:
        message = f"--commits needs git and a repository, and found none at {root}."
        raise ReprodbError(message, error.details) from None
    line = _line(top, text)
    lent = _never_committed(root, target, line[-1])

    @contextlib.contextmanager
    def prepared(commit: str) -> Iterator[Setup]:
        with checkout.at_commit(root, commit, python) as setup:
            if lent:
                (setup.root / lent).parent.mkdir(parents=True, exist_ok=True)
                (setup.root / lent).unlink(missing_ok=True)
                shutil.copyfile(root / lent, setup.root / lent)
            yield setup

    return [Candidate(commit[:8], functools.partial(prepared, commit), commit) for commit in line]


def _never_committed(root: Path, target: str, newest: str) -> str | None:
    """A case file written for this search, which every commit then borrows."""
    file = split_target(target)[0]
    if not (root / file).is_file():
        return None
    if root not in (root / file).resolve().parents:
        raise ReprodbError(f"{file} lies outside {root}. Move it inside; it need not be committed.")
    return None if _git(root, "ls-tree", "--name-only", newest, "--", file) else file
