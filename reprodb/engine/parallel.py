"""Several workers at once. The threads here only wait: the work is done in other processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from reprodb.engine.case_run import Context, Job
from reprodb.engine.outcome import Outcome
from reprodb.runner import Worker

T = TypeVar("T")
R = TypeVar("R")


def run(
    items: Sequence[T],
    servers: Sequence[Callable[[T], R]],
    finished: Callable[[R], None],
    cancel: Callable[[], None],
) -> list[R]:
    """Each item's result, in order. Each server has a thread; `finished` is called in this one.

    `cancel` must stop the workers, which Ctrl-C does not reach.
    """
    waiting = deque(enumerate(items))
    ended: queue.Queue[tuple[int | None, Any]] = queue.Queue()

    def serve(server: Callable[[T], R]) -> None:
        while True:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                ended.put((index, server(item)))
            except BaseException as error:
                ended.put((None, error))
                return

    results: dict[int, R] = {}
    try:
        for server in servers[: len(items)]:
            threading.Thread(target=serve, args=(server,), daemon=True).start()
        while len(results) < len(items):
            index, result = ended.get()
            if index is None:
                raise result
            results[index] = result
            finished(result)
    except BaseException:
        waiting.clear()
        cancel()
        raise
    return [results[index] for index in range(len(items))]


def cases(
    context: Context,
    jobs: Sequence[Job],
    workflow: Callable[[Context, Job], Outcome],
    at_once: int,
    finished: Callable[[Outcome], None],
) -> list[Outcome]:
    """Every worker keeps its usual number of threads, since fewer could change the bits."""
    first = context.runner
    assert isinstance(first, Worker)
    with contextlib.ExitStack() as stack:
        stack.callback(first.stop)
        others = [stack.enter_context(first.twin()) for _ in jobs[1:at_once]]
        contexts = [context, *(dataclasses.replace(context, runner=other) for other in others)]
        servers = [functools.partial(workflow, each) for each in contexts]
        return run(jobs, servers, finished, stack.close)
