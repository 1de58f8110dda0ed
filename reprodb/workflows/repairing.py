"""`verify --repair`: bring missing and damaged files back from git's history.

Records with the same results share a data file, so a merge can join a branch that pruned one with
a branch that began to use it. A file's name vouches for its content, so any copy that fits will do.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

from reprodb import git
from reprodb.config import Project
from reprodb.errors import StoreError
from reprodb.store import files, manifest
from reprodb.workflows.upkeep import Verification, verify


def repair(project: Project) -> Verification:
    """What is still wrong afterwards. A manifest that comes back may name more lost files."""
    repository, result = git.Repository(project.golden), verify(project)
    repaired: list[Path] = []
    while back := [p for lost in sorted(result.lost) if (p := _restore(repository, lost))]:
        repaired += back
        result = verify(project)
    result.repaired = repaired
    return result


def _restore(repository: git.Repository, lost: Path) -> Path | None:
    pattern = lost.relative_to(repository.path).as_posix()
    for name, content in repository.versions(pattern):
        path = repository.path / name
        if _fits(path, content) and not (path.is_file() and path.read_bytes() == content):
            files.write(path, content)
            return path
    return None


def _fits(path: Path, content: bytes) -> bool:
    if path.suffix == ".h5":
        return hashlib.sha256(content).hexdigest().startswith(path.stem)
    try:
        manifest.parse(path, content)
    except StoreError:
        return False
    return True
