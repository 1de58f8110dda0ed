"""Commits as candidates for bisect."""

from __future__ import annotations

import functools
from pathlib import Path

from reprodb.diagnose.bisect.candidates import Candidate
from reprodb.engine import checkout
from reprodb.engine.side import Job, Place
from reprodb.errors import ReprodbError
from reprodb.git import Repository


def _line(git: Repository, text: str) -> list[str]:
    """Oldest first, following first parents: a merged branch is one step."""
    start, dots, end = text.partition("..")
    if not (start and dots) or end.startswith("."):
        raise ReprodbError(f"Cannot read the range {text!r}. Write it as v1.2..HEAD.")
    old, new = checkout.resolve(git.path, start), checkout.resolve(git.path, end or "HEAD")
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
    borrows = [] if job.reads_own_data else _never_committed(root, job.file, line[-1])

    def place(commit: str) -> Place:
        return Place(python, commit=commit, borrows=borrows, links_untracked=job.reads_own_data)

    return [Candidate(commit[:8], functools.partial(place, commit), commit) for commit in line]


def _never_committed(root: Path, file: str, newest: str) -> list[str]:
    """A case file written for this search, which every commit then borrows."""
    if (root / file).is_file() and root not in (root / file).resolve().parents:
        raise ReprodbError(f"{file} lies outside {root}. Move it inside; it need not be committed.")
    return checkout.absent(root, newest, [file])
