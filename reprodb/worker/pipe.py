"""The worker's loop: each request calls one method of the Server."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
from typing import IO, Any

from reprodb.errors import ReprodbError
from reprodb.schema import wire
from reprodb.schema.records import Record
from reprodb.worker.process import memory

_working = threading.Lock()  # held while a request is answered


def serve() -> None:
    # The pipes move to private descriptors, so that a case may print and read as it likes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    ranked, scratch, root = sys.argv.pop(), sys.argv.pop(), sys.argv.pop()
    with contextlib.ExitStack() as joined:
        try:
            with memory.importing():
                _require_torch()
            from reprodb.worker.ranks import joining

            inbox: queue.Queue[Any] = queue.Queue()
            threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
            if ranked:
                joined.enter_context(joining.as_worker(os.path.join(scratch, "store")))
        except ReprodbError as error:
            wire.send(replies, {"error": [str(error), ""], "last": True})
            return
        _answer(root, scratch, inbox, replies)


def _answer(root: str, scratch: str, inbox: queue.Queue[Any], replies: IO[bytes]) -> None:
    from reprodb.worker.ranks import group
    from reprodb.worker.server import Server

    server = Server(root, isolated=True, scratch=scratch)
    wire.send(replies, {"result": None})
    while True:
        request = inbox.get()
        try:
            with _working:
                result = server.dispatch(*request)
            kind = "record" if isinstance(result, Record) else "result"
            reply: dict[str, Any] = {"result": None} if group.rank() else {kind: result}
        except ReprodbError as error:
            reply = {"error": [str(error), error.details, getattr(error, "raised_at", ())]}
            reply["stranded"] = isinstance(error, group.Stranded)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        wire.send(replies, {**reply, "spoiled": server.spoiled})
        request = reply = result = {}


def _listen(requests: IO[bytes], inbox: queue.Queue[Any]) -> None:
    with contextlib.suppress(EOFError):
        while True:
            inbox.put(wire.receive(requests))
    # The parent is gone, or has lost patience. As after Ctrl-C, the case and its programs may
    # release their locks, but one that hangs must not live on.
    leads = hasattr(os, "killpg") and os.getpgrp() == os.getpid()
    if _working.locked():
        if leads:
            os.killpg(0, signal.SIGINT)
        else:
            _thread.interrupt_main()
        _working.acquire(timeout=wire.CLEAN_UP_SECONDS)
    if leads:
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _require_torch() -> None:
    try:
        import numpy
        import torch

        torch.from_numpy(numpy.zeros(1))
    except Exception as error:
        raise ReprodbError(
            f"{sys.executable} cannot use torch and numpy ({error}). Install them there, "
            "or name another interpreter with --python."
        ) from None
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 1):
        raise ReprodbError(f"torch {torch.__version__} is too old: reprodb needs 2.1 or later.")
