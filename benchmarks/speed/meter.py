"""The wall time, CPU time and peak memory of a command, with all its descendants. Linux only."""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    cpu: float  # seconds, of the user and the system
    memory: int  # bytes: the sum of each process's own peak, which is at least their joint peak
    code: int
    output: str


def _family(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            yield from _family(int(child))


def _peak(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def cost(
    command: Sequence[object], folder: Path, variables: Mapping[str, str] = {}, cap: int = 0
) -> Cost:
    """`cap` limits the bytes that each process may allocate."""
    peaks: dict[int, int] = {}
    ended = threading.Event()

    def watch(root: int) -> None:
        earlier: dict[int, int] = {}
        while not ended.wait(0.02):
            # A child that has forked but not yet started its program shows its parent's memory.
            now = {pid: _peak(pid) for pid in _family(root)}
            peaks.update((pid, now[pid]) for pid in now if pid in earlier and now[pid])
            earlier = now

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, **variables},
            stdout=log,
            stderr=subprocess.STDOUT,
            preexec_fn=limit if cap else None,
        )
        threading.Thread(target=watch, args=(process.pid,), daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        ended.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        # The kernel knows the largest peak exactly; the samples give the others.
        memory = 1024 * usage.ru_maxrss + sum(sorted(peaks.values())[:-1])
        return Cost(
            seconds, usage.ru_utime + usage.ru_stime, memory, process.returncode, log.read()
        )
