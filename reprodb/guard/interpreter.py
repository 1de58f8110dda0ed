"""The part of the guard that lives in Python, for the worker and each Python that it starts."""

from __future__ import annotations

import functools
import json
import os
import signal
import sys
from typing import Any, Sequence

from reprodb.guard import compiled, data_files, importing, programs, trackers
from reprodb.guard.hosts import Hosts
from reprodb.guard.network import Network
from reprodb.guard.paths import Paths
from reprodb.guard.scratch import Scratch
from reprodb.guard.throwaway import Copy

_VARIABLE = "REPRODB_GUARD"  # children/sitecustomize.py knows it too


def install(copy: Copy, allowed_hosts: Sequence[str]) -> Paths:
    sys.dont_write_bytecode = True
    paths = Paths(copy)
    paths.install()
    compiled.install(paths)
    data_files.install(paths)
    programs.install(paths, functools.partial(variables, copy, allowed_hosts))
    if copy.has_links:
        importing.replace("signal", "signal", _restarting)
    Network(copy.scratch, Hosts(allowed_hosts)).install(is_supervised=copy.has_links)
    trackers.install()
    return paths


def _restarting(set_handler: importing.Function) -> importing.Function:
    """A DataLoader's process that ends must not fail a call that waits for the supervisor."""

    @functools.wraps(set_handler)
    def handling(signalnum: int, handler: Any) -> Any:
        before = set_handler(signalnum, handler)
        if signalnum == signal.SIGCHLD:
            signal.siginterrupt(signalnum, False)
        return before

    return handling


def variables(copy: Copy, allowed_hosts: Sequence[str], python_path: str) -> dict[str, str]:
    """With these a new Python, such as a DataLoader's, calls `install_in_child` as it starts."""
    own = os.path.join(os.path.dirname(os.path.realpath(__file__)), "children")
    others = [p for p in python_path.split(os.pathsep) if p and p != own]
    return {
        _VARIABLE: json.dumps([copy.scratch.short, copy.has_links, list(allowed_hosts)]),
        "PYTHONPATH": os.pathsep.join([own, *others]),
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def install_in_child() -> None:
    scratch, has_links, allowed_hosts = json.loads(os.environ[_VARIABLE])
    install(Copy(Scratch(scratch), has_links), allowed_hosts)
