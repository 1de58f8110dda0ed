"""Asking git where a project stands."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path


def head(root: Path, golden: Path) -> tuple[str | None, bool]:
    """The commit, and whether tracked files outside `golden` differ from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    paths = ["--", ":/"]
    if root in golden.parents:
        paths.append(f":(exclude,literal){os.path.relpath(golden, root)}")
    try:
        done = subprocess.run(
            command + paths, cwd=root, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None, False
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid")), None)
    return None if commit == "(initial)" else commit, any(line[0] != "#" for line in lines)
