"""Putting a process under guard. That cannot be undone, so afterwards it runs nothing else."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import torch

from reprodb.worker.guard import landlock, redirecting, uploads
from reprodb.worker.guard.overlay import Overlay

_DEVICES = ("/dev", "/proc")


class Guard:
    def __init__(self, scratch: str, root: Path) -> None:
        """All ranks share `scratch`, and the parent removes it."""
        scratch = os.path.realpath(scratch)
        caches = [cache for cache in _caches() if cache not in (root, *root.parents)]
        temporary = os.path.join(scratch, "tmp")
        os.makedirs(temporary, exist_ok=True)
        os.environ["TMPDIR"] = tempfile.tempdir = temporary
        sys.dont_write_bytecode = True
        free = [scratch, *map(str, caches), *_DEVICES]
        self.by_kernel = landlock.confine(free)
        self.overlay = Overlay(scratch, free)
        redirecting.install(self.overlay)
        uploads.refuse()


def _caches() -> list[Path]:
    """Downloads and compiled kernels, which every run would otherwise have to make again."""
    home, given = Path(os.path.expanduser("~")), os.environ.get
    usual = Path(given("XDG_CACHE_HOME") or home / ".cache")
    wanted = [
        given("TORCHINDUCTOR_CACHE_DIR"),  # which torch sets as it loads its compiler
        given("HF_HOME") or usual / "huggingface",
        given("TORCH_HOME") or usual / "torch",
        given("TORCH_EXTENSIONS_DIR") or usual / "torch_extensions",
        *map(given, ("HF_HUB_CACHE", "HF_DATASETS_CACHE")),
        torch.version.cuda and (given("TRITON_CACHE_DIR") or home / ".triton"),
    ]
    found = []
    for folder in (Path(each).expanduser().resolve() for each in wanted if each):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # a read-only home, which the script could not write to either
            continue
        found.append(folder)
    return found
