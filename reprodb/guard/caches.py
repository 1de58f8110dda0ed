"""What every run would otherwise have to download or compile again.

Downloads go to the copy like any write. After the run, those that the real cache lacks are added
to it. Kernels are compiled into a folder of reprodb's own.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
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
_REPOSITORY = r"(models|datasets)--[^/]+"
_DATA_SET = r"[^/]+/[^/]+/[\d.]+/[0-9a-f]{16,}"


class DownloadCache(NamedTuple):
    """A variable may name a folder that holds the user's runs too, so entries go by their form."""

    folder: str
    entries: str  # a pattern for the files and folders that are added whole
    links: str = ""  # and one for links


def variables(copy: Copy) -> dict[str, str]:
    found = {name: os.path.join(copy.scratch.kernels, name.lower()) for name in _KERNELS}
    # Then the Hub downloads with Python, whose requests can be seen to be downloads.
    found.update(HF_HUB_DISABLE_XET="1", HF_HUB_ENABLE_HF_TRANSFER="0")
    for name in _HOMES if copy.has_links else ():
        if os.path.isabs(folder := os.environ.get(name, "")):
            found[name] = copy.link_target(os.path.normpath(folder))
    return found


def of_downloads() -> list[DownloadCache]:
    given = os.environ.get
    usual = given("XDG_CACHE_HOME") or "~/.cache"
    hugging_face = given("HF_HOME") or os.path.join(usual, "huggingface")
    hub = given("HF_HUB_CACHE") or given("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
    datasets = given("HF_DATASETS_CACHE") or f"{hugging_face}/datasets"
    torch_hub = os.path.join(given("TORCH_HOME") or os.path.join(usual, "torch"), "hub")
    snapshot = _REPOSITORY + "/snapshots/[0-9a-f]{40}"
    caches = [
        DownloadCache(hub, f"{_REPOSITORY}/(blobs|refs)/[^/]+|{snapshot}", links=f"{snapshot}/.+"),
        DownloadCache(
            datasets, rf"downloads/[0-9a-f]{{64}}(\.json)?|{_DATA_SET}(/cache-\w+\.arrow)?"
        ),
        DownloadCache(torch_hub, r"checkpoints/[^/]+|[^/]+_[^/]+_[^/]+"),  # owner_repository_branch
    ]
    return [c._replace(folder=os.path.abspath(os.path.expanduser(c.folder))) for c in caches]


def add_downloads(copy: Copy, caches: list[DownloadCache]) -> None:
    """After a run that got through, and so has finished them. Nothing that exists is replaced."""
    for cache in caches:
        with contextlib.suppress(OSError):  # the cache may be read-only, or full
            if copy.holds(place := copy.for_reading(cache.folder)):
                for entry in _new_entries(copy, cache, place, ""):
                    _add(entry, copy.outside(entry))


def _new_entries(copy: Copy, cache: DownloadCache, folder: str, above: str) -> Iterator[str]:
    """By name, so that a blob is there before the link to it."""
    for entry in sorted(_finished(folder), key=lambda entry: entry.name):
        pattern = cache.links if entry.is_symlink() else cache.entries
        is_new = not os.path.lexists(copy.outside(entry.path))
        if is_new and re.fullmatch(pattern, above + entry.name):
            yield entry.path
        elif entry.is_dir(follow_symlinks=False):
            yield from _new_entries(copy, cache, entry.path, f"{above}{entry.name}/")


def _finished(folder: str) -> list[os.DirEntry[str]]:
    return [
        entry
        for entry in os.scandir(folder)
        if not any(fnmatch.fnmatch(entry.name, pattern) for pattern in _UNFINISHED)
        if not stand_ins.original_of(entry.path)
    ]


def _add(place: str, real: str) -> None:
    """Under another name first, so that a run of the user's never finds half of it."""
    holder = Path(real).with_name(f"{uuid.uuid4().hex}.incomplete")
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
