"""Reading a repository's history. A clone that the user names is never written to."""

from __future__ import annotations

import io
import os
import subprocess
import tarfile
from pathlib import Path

import click

from benchmarks.replay.repositories import Repository

Files = dict[str, str]  # text by path

# Line endings, hooks and signing are the user's own taste, and must not reach the replay.
_SETTINGS = ("core.autocrlf=false", f"core.hooksPath={os.devnull}", "commit.gpgsign=false")
_IDENTITY = ("user.name=replay", "user.email=replay@example.invalid")
# In a git hook, these would point every command at the user's checkout.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def git(folder: Path, *words: str) -> bytes:
    settings = [word for setting in (*_SETTINGS, *_IDENTITY) for word in ("-c", setting)]
    variables = {name: value for name, value in os.environ.items() if name not in _REDIRECTS}
    command = ["git", "-C", str(folder), *settings, *words]
    done = subprocess.run(command, env=variables, capture_output=True)
    if done.returncode:
        problem = done.stderr.decode(errors="replace").strip()
        raise click.ClickException(f"`git {' '.join(words)}` failed in {folder}: {problem}")
    return done.stdout


def cached(repository: Repository, cache: Path) -> Path:
    """A clone from GitHub, made on first use."""
    clone = cache.resolve() / repository.github.replace("/", "+")
    if not clone.exists():
        cache.mkdir(parents=True, exist_ok=True)
        git(cache, "clone", "--bare", f"https://github.com/{repository.github}.git", str(clone))
    return clone


def commits(repository: Repository, clone: Path) -> list[str]:
    """The oldest first."""
    span = f"{repository.after}..{repository.until}"
    listed = git(clone, "rev-list", "--first-parent", "--reverse", span, "--", *repository.models)
    return listed.decode().split()


def files(repository: Repository, clone: Path, commit: str) -> Files:
    """The Python files of the model's package.

    Its __init__.py is left empty. That of vit-pytorch imports every model, and so torchvision.
    """
    found = {}
    with tarfile.open(fileobj=io.BytesIO(git(clone, "archive", commit, repository.code))) as tar:
        for member in tar:
            if member.isfile() and member.name.endswith(".py"):
                stream = tar.extractfile(member)
                assert stream is not None
                empty = member.name.endswith("/__init__.py")
                found[member.name] = "" if empty else stream.read().decode()
    return found
