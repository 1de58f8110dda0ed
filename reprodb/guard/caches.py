"""What every run would otherwise have to download or compile again.

Downloads go to the copy like any write. After the run, those that the real cache lacks are added
to it. Kernels are compiled into a folder of reprodb's own.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import shutil
import uuid
from pathlib import Path
from typing import Iterator, NamedTuple

from reprodb.guard import disk, stand_ins
from reprodb.guard.throwaway import Copy

_KERNELS = """TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR CUDA_CACHE_PATH
    PYTORCH_KERNEL_CACHE_PATH MIOPEN_CUSTOM_CACHE_DIR AMD_COMGR_CACHE_DIR""".split()
# Folders that compiled code writes below, whose variables can be pointed into the copy.
_HOMES = """HOME XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME TORCH_HOME TRITON_HOME HF_HOME
    HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE
    MIOPEN_USER_DB_PATH""".split()
_UNFINISHED = ("*.incomplete", "*.partial", "*.lock", "tmp*")


class Cache(NamedTuple):
    """A variable may name a folder that holds the user's runs too, so an entry has its marks."""

    folder: str
    entries: str  # a pattern for the folders that hold downloads
    mark: str = ""  # a file that such a folder has


def variables(copy: Copy) -> dict[str, str]:
    found = {name: os.path.join(copy.scratch.kernels, name.lower()) for name in _KERNELS}
    # Then the Hub downloads with Python, whose requests can be seen to be downloads.
    found.update(HF_HUB_DISABLE_XET="1", HF_HUB_ENABLE_HF_TRANSFER="0")
    for name in _HOMES if copy.has_links else ():
        if os.path.isabs(folder := os.environ.get(name, "")):
            found[name] = copy.link_target(os.path.normpath(folder))
    return found


def of_downloads() -> list[Cache]:
    given = os.environ.get
    usual = given("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = given("HF_HOME") or os.path.join(usual, "huggingface")
    hub = given("HF_HUB_CACHE") or given("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
    datasets = given("HF_DATASETS_CACHE") or f"{hugging_face}/datasets"
    torch_hub = os.path.join(given("TORCH_HOME") or os.path.join(usual, "torch"), "hub")
    caches = [
        Cache(hub, "models--*", "snapshots"),
        Cache(hub, "datasets--*", "snapshots"),
        Cache(datasets, "downloads"),
        Cache(datasets, "*/*/*/*", "dataset_info.json"),
        Cache(torch_hub, "checkpoints"),
        Cache(torch_hub, "*", "hubconf.py"),
    ]
    return [c._replace(folder=os.path.abspath(os.path.expanduser(c.folder))) for c in caches]


def add_downloads(copy: Copy, caches: list[Cache]) -> None:
    """Nothing that exists is replaced."""
    for cache in caches:
        with contextlib.suppress(OSError):  # the cache may be read-only, or full
            if not copy.holds(place := copy.for_reading(cache.folder)):
                continue
            for entry in _new_or_changed(place, cache.entries.split("/")):
                if os.path.lexists(os.path.join(entry, cache.mark)):
                    _add(entry, copy.outside(entry))


def _new_or_changed(folder: str, patterns: list[str]) -> Iterator[str]:
    if not patterns:
        yield folder
        return
    for entry in _finished(folder):
        if entry.is_dir(follow_symlinks=False) and fnmatch.fnmatch(entry.name, patterns[0]):
            yield from _new_or_changed(entry.path, patterns[1:])


def _finished(folder: str) -> list[os.DirEntry[str]]:
    return [
        entry
        for entry in os.scandir(folder)
        if not any(fnmatch.fnmatch(entry.name, pattern) for pattern in _UNFINISHED)
        if not stand_ins.original_of(entry.path)
    ]


def _add(place: str, real: str) -> None:
    if os.path.isdir(real) and os.path.isdir(place) and not os.path.islink(place):
        for entry in sorted(_finished(place), key=lambda entry: entry.name):
            _add(entry.path, os.path.join(real, entry.name))
    elif not os.path.lexists(real):
        # Under another name first, so that a run of the user's never finds half of it.
        holder = Path(real).with_name(f"tmp{uuid.uuid4().hex}")
        holder.mkdir(parents=True)
        try:
            _copy(place, str(holder / "entry"))
            if not os.path.lexists(real):
                os.rename(holder / "entry", real)
        finally:
            disk.remove_tree(str(holder))


def _copy(place: str, target: str) -> None:
    if os.path.isdir(place) and not os.path.islink(place):
        os.mkdir(target)
        for entry in _finished(place):
            _copy(entry.path, os.path.join(target, entry.name))
    elif not (os.path.islink(place) and os.path.isabs(os.readlink(place))):
        shutil.copy2(place, target, follow_symlinks=False)
