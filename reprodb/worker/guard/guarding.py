"""Putting a process under guard. That cannot be undone, so afterwards it runs nothing else."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Iterator

import torch

from reprodb.schema.settings import REAL_CHECKOUT
from reprodb.worker.guard import landlock, programs, redirecting, uploads
from reprodb.worker.guard.overlay import Overlay
from reprodb.worker.loading import Loader

_DEVICES = ("/dev", "/proc")


class Guard:
    def __init__(self, scratch: str, loader: Loader) -> None:
        """All ranks share `scratch`, and the parent removes it."""
        self._scratch, self._runs = os.path.realpath(scratch), 0
        roots = loader.root, Path(os.environ.get(REAL_CHECKOUT, loader.root))
        above = {folder for root in roots for folder in (root, *root.parents)}
        free = [self._scratch, *(str(c) for c in _caches() if c not in above), *_DEVICES]
        sys.dont_write_bytecode = True
        self.by_kernel = landlock.confine(free)
        self.overlay = Overlay(self._scratch, free)
        redirecting.install(self.overlay)
        uploads.refuse()
        self.programs = programs.watch(loader.owns, refuse=not self.by_kernel)

    def before_run(self, goes_on: bool) -> None:
        """The run gets a temporary folder of its own, unless it `goes_on` from the last one."""
        self._runs += not goes_on
        temporary = os.path.join(self._scratch, f"tmp{self._runs}")
        os.makedirs(temporary, exist_ok=True)
        os.environ["TMPDIR"] = tempfile.tempdir = temporary
        os.environ.update(uploads.SWITCHED_OFF)


def _caches() -> Iterator[Path]:
    """Downloads and compiled kernels, which every run would otherwise have to make again.

    Never the whole of a *_HOME, which may be the disk that also holds the user's runs.
    """
    home, given = Path(os.path.expanduser("~")), os.environ.get
    usual = Path(given("XDG_CACHE_HOME") or home / ".cache")
    hugging_face = Path(given("HF_HOME") or usual / "huggingface")
    wanted = [
        *(
            given(f"HF_{part.upper()}_CACHE") or hugging_face / part
            for part in ("hub", "datasets", "modules", "xet")
        ),
        Path(given("TORCH_HOME") or usual / "torch", "hub"),
        given("TORCH_EXTENSIONS_DIR") or usual / "torch_extensions",
        given("TORCHINDUCTOR_CACHE_DIR"),  # which torch sets as it loads its compiler
        torch.version.cuda and (given("TRITON_CACHE_DIR") or home / ".triton"),
    ]
    for folder in (Path(each).expanduser().resolve() for each in wanted if each):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # a read-only home, which the script could not write to either
            continue
        yield folder
