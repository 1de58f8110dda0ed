"""The project at another commit, in a temporary worktree and never in the user's own."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from reprodb import git
from reprodb.runner import interpreter
from reprodb.schema.records import Fact

# Set when we are called from a git hook, these would point every command at the user's checkout.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_ASK_FOR_PATHS = """
import json, os, sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
paths = [os.path.dirname(p) for finder in finders for p in getattr(finder, "MAPPING", {}).values()]
own = tuple(os.path.join(prefix, "") for prefix in (sys.prefix, sys.base_prefix))
print(json.dumps([path for path in sys.path + paths if not os.path.join(path, "").startswith(own)]))
"""


@dataclass
class Setup:
    """Where, and in which interpreter, a worker runs."""

    root: Path
    python: str | None
    settings: dict[str, Fact] = field(default_factory=dict)


def repository(root: Path) -> git.Repository:
    variables = dict.fromkeys(_REDIRECTS) | git.trusted(root).variables
    return git.Repository(root, variables, (f"core.hooksPath={os.devnull}",))


@contextlib.contextmanager
def at_commit(root: Path, commit: str, python: str | None, lend: bool = False) -> Iterator[Setup]:
    """Raises GitError if there is no such commit. A script needs `lend`, for its data."""
    top = Path(repository(root).text("rev-parse", "--show-toplevel")).resolve()
    with tempfile.TemporaryDirectory(prefix="reprodb-") as scratch:
        tree = Path(scratch).resolve() / "tree"
        inner = tree / root.relative_to(top)
        # An editable install would import the user's checkout at every commit, and hide the change.
        own = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
        own += [folder for folder in _editable(python) if folder.is_relative_to(top)]
        mapped = [tree / p.relative_to(top) if p.is_relative_to(top) else p for p in own]
        path = os.pathsep.join(map(str, [inner / "src", inner, *mapped]))
        try:
            repository(root).run("worktree", "add", "--quiet", "--detach", "--", str(tree), commit)
            inner.mkdir(parents=True, exist_ok=True)
            if lend:
                lend_untracked(root, inner)
            yield Setup(inner, python, {"PYTHONPATH": path})
        finally:
            repository(root).ask("worktree", "remove", "--force", str(tree))


def lend_untracked(top: Path, tree: Path) -> None:
    """As links, which only a script's guard makes safe. Python files are copied, as source."""
    listed = repository(top).text("ls-files", "--others", "--directory", "-z")
    for name in filter(None, listed.split("\0")):
        if not os.path.lexists(tree / name) and (tree / name).resolve().is_relative_to(tree):
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            lend = shutil.copyfile if name.endswith(".py") else os.symlink
            lend(top / name, tree / name)


def _editable(python: str | None) -> list[Path]:
    """The folders that editable installs import from, by a .pth file or by setuptools' finder."""
    try:
        command = [interpreter(python), "-I", "-c", _ASK_FOR_PATHS]
        printed = subprocess.run(command, capture_output=True, timeout=120).stdout
        return [Path(folder).resolve() for folder in json.loads(printed.splitlines()[-1])]
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return []  # starting a worker will say what is wrong with this Python
