"""Commits as candidates, checked out in a temporary worktree and never in the user's own."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from reprodb import git
from reprodb.diagnose.bisecting.candidates import Candidate, Setup
from reprodb.errors import ReprodbError
from reprodb.runner import interpreter
from reprodb.schema.records import split_target

# Set when we are called from a git hook, these would point every command at the user's checkout.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_ASK_FOR_PATHS = """
import json, os, sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
paths = [os.path.dirname(p) for finder in finders for p in getattr(finder, "MAPPING", {}).values()]
own = tuple(os.path.join(prefix, "") for prefix in (sys.prefix, sys.base_prefix))
print(json.dumps([path for path in sys.path + paths if not os.path.join(path, "").startswith(own)]))
"""


def _git(folder: Path, *arguments: str) -> str:
    repository = git.Repository(
        folder, dict.fromkeys(_REDIRECTS), (f"core.hooksPath={os.devnull}",)
    )
    return repository.text(*arguments)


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


@contextlib.contextmanager
def line_up(root: Path, text: str, python: str | None, target: str) -> Iterator[list[Candidate]]:
    try:
        top = Path(_git(root, "rev-parse", "--show-toplevel")).resolve()
    except ReprodbError as error:
        message = f"--commits needs git and a repository, and found none at {root}."
        raise ReprodbError(message, error.details) from None
    line = _line(top, text)
    with tempfile.TemporaryDirectory(prefix="reprodb-bisect-") as scratch:
        tree = Path(scratch).resolve() / "tree"
        inner = tree / root.relative_to(top)
        # An editable install would import the user's checkout at every commit, and hide the change.
        own = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        own += [folder for folder in _editable(python) if folder.is_relative_to(top)]
        mapped = [tree / p.relative_to(top) if p.is_relative_to(top) else p for p in own]
        path = os.pathsep.join(map(str, [inner / "src", inner, *mapped]))
        lent = _never_committed(root, target, line[-1])

        def prepare(commit: str) -> Setup:
            _git(tree, "checkout", "--quiet", "--force", "--detach", commit)
            _git(tree, "clean", "-ffdxq")
            inner.mkdir(parents=True, exist_ok=True)
            if lent:
                (inner / lent).parent.mkdir(parents=True, exist_ok=True)
                (inner / lent).unlink(missing_ok=True)
                shutil.copyfile(root / lent, inner / lent)
            return Setup(inner, python, {"PYTHONPATH": path})

        try:
            _git(top, "worktree", "add", "--quiet", "--no-checkout", "--detach", str(tree), line[0])
            yield [
                Candidate(commit[:8], functools.partial(prepare, commit), commit) for commit in line
            ]
        finally:
            with contextlib.suppress(ReprodbError):
                _git(top, "worktree", "remove", "--force", str(tree))


def _editable(python: str | None) -> list[Path]:
    """The folders that editable installs import from, by a .pth file or by setuptools' finder."""
    try:
        command = [interpreter(python), "-I", "-c", _ASK_FOR_PATHS]
        printed = subprocess.run(command, capture_output=True, timeout=120).stdout
        return [Path(folder).resolve() for folder in json.loads(printed.splitlines()[-1])]
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return []  # the first candidate will say what is wrong with this Python


def _never_committed(root: Path, target: str, newest: str) -> str | None:
    """A case file written for this search, which every commit then borrows."""
    file = split_target(target)[0]
    if not (root / file).is_file():
        return None
    if root not in (root / file).resolve().parents:
        raise ReprodbError(f"{file} lies outside {root}. Move it inside; it need not be committed.")
    return None if _git(root, "ls-tree", "--name-only", newest, "--", file) else file
