"""Running a case in the caller's own process, which may be one rank of a job."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from reprodb.errors import ReprodbError
from reprodb.runner.base import Runner

T = TypeVar("T")


class InProcess(Runner):
    def __init__(self, root: Path) -> None:
        try:
            from reprodb.worker.ranks.leading import Leader
            from reprodb.worker.server import Server
        except ImportError as error:
            raise ReprodbError(f"Running a case needs torch ({error}). Install it.") from None
        self._leader = Leader(Server(str(root), isolated=False).dispatch)

    def send(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._leader.call(method, args, kwargs)

    def once(self, work: Callable[[], T], case: Any) -> T:
        """Do `work` on rank 0 alone. The other ranks run their own `case` when it does."""
        return self._leader.lead(work, case)
