"""Bringing the ranks together: as workers of one parent, or inside the user's own job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
from typing import Any, Iterator
from unittest.mock import patch

import torch

from reprodb.errors import ReprodbError
from reprodb.schema.records import Environment
from reprodb.worker.ranks import group

ARRIVAL_SECONDS = 120
dist: Any = torch.distributed


class _DefaultGroup:
    """The process group that cases find ready. A case is built many times, so it stays open."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._count = itertools.count()
        with_gpu = torch.cuda.is_available() and dist.is_nccl_available()
        self.usual = "cpu:gloo,cuda:nccl" if with_gpu else "gloo"
        if torch.cuda.is_available():
            local = int(os.environ.get("LOCAL_RANK", rank))
            torch.cuda.set_device(local % torch.cuda.device_count())

    def init(self, backend: str | None = None, *_: Any, **__: Any) -> None:
        if dist.is_initialized():
            if backend is None or str(backend).lower() == dist.get_backend():
                return
            self._destroy()
        store = dist.PrefixStore(f"reprodb-default-{next(self._count)}", self._store)
        self._init(backend or self.usual, store=store, rank=self._rank, world_size=self._size)

    def destroy(self, group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            self._destroy(group)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        self.init(self.usual)
        with patch.multiple(dist, init_process_group=self.init, destroy_process_group=self.destroy):
            yield


@contextlib.contextmanager
def as_worker(path: str) -> Iterator[None]:
    """Meet through a file, so that no port has to be agreed on."""
    if not dist.is_available():
        raise ReprodbError("This build of torch has no torch.distributed. Run one process.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(path, -1)
    channel = _channel(store, rank, size)
    with group.using(channel), _DefaultGroup(store, rank, size).standing_in():
        yield


def gpu_shortage() -> str:
    """What to say if ranks would share a GPU, which NCCL refuses. A job's own gloo group may."""
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    ours = hasattr(dist, "init_process_group") and hasattr(dist.init_process_group, "__self__")
    if not (group.joined() and 0 < gpus < ranks and (ours or "nccl" in dist.get_backend())):
        return ""
    noun = "GPU" if gpus == 1 else "GPUs"
    return (
        f"There are {ranks} ranks and only {gpus} {noun}, but each rank needs its "
        f"own. Use --set world_size={gpus}, fewer processes in torchrun, or --device cpu."
    )


def has_process_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def _in_a_job() -> bool:
    """Whether this process is one rank of several, and not yet joined to them."""
    if group.joined() or not dist.is_available():
        return False
    if dist.is_initialized():
        return bool(dist.get_world_size() > 1)
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


@functools.lru_cache(maxsize=None)
def _own_default_group() -> _DefaultGroup:
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return _DefaultGroup(*next(dist.rendezvous("env://")))


_serial = itertools.count()


@functools.lru_cache(maxsize=1)
def _job_channel(world: Any) -> group.Channel:
    store = dist.PrefixStore(str(next(_serial)), dist.distributed_c10d._get_default_store())
    return _channel(store, world.rank(), world.size())


# A thread of gloo that still frees a tensor while Python shuts down aborts the process.
atexit.register(_job_channel.cache_clear)


@contextlib.contextmanager
def in_job() -> Iterator[None]:
    """Use the job's process group, or open one if it has none yet. Outside a job, do nothing."""
    with contextlib.ExitStack() as stack:
        if _in_a_job():
            if not dist.is_initialized() or _own_default_group.cache_info().currsize:
                stack.enter_context(_own_default_group().standing_in())
            stack.enter_context(group.using(_job_channel(dist.group.WORLD)))
        yield


def _channel(store: Any, rank: int, size: int) -> group.Channel:
    try:
        return group.Channel(dist.PrefixStore("reprodb", store), rank, size, ARRIVAL_SECONDS)
    except RuntimeError as error:
        raise ReprodbError(
            f"The {size} ranks did not meet ({str(error).splitlines()[0][:200]}). Call reprodb on "
            f"every rank, within {ARRIVAL_SECONDS} seconds of each other."
        ) from None


def facts(device: str = "cpu") -> Environment:
    """Of a back end such as "cpu:gloo,cuda:nccl", only the part that this device type uses."""
    if not group.joined():
        return {}
    whole = str(dist.get_backend())
    parts = dict(part.split(":", 1) for part in whole.split(",") if ":" in part)
    return {"world_size": group.size(), "backend": parts.get(device, whole)}
