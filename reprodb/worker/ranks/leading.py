"""The Python API inside a job: rank 0 reads, decides and writes, and the others follow it."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, TypeVar, cast

from reprodb.errors import ReprodbError
from reprodb.worker.ranks import group, joining

T = TypeVar("T")


class Leader:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def call(self, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        _announce("call", method, (args, {k: v for k, v in kwargs.items() if k != "case"}))
        return self._call(method, args, kwargs)

    def lead(self, work: Callable[[], T], case: Any) -> T:
        with joining.in_job():
            if group.rank():
                return cast(T, self._follow(case))
            try:
                result = work()
            except BaseException as error:
                _announce("raise", f"On rank 0: {error}", getattr(error, "details", ""))
                raise
            _announce("return", result, None)
            return result

    def _follow(self, case: Any) -> Any:
        try:
            while True:
                kind, first, second = group.exchange(None)[0]
                if kind == "return":
                    return first
                if kind == "raise":
                    raise ReprodbError(first, second)
                own = {"case": case} if first == "run" and case is not None else {}
                with contextlib.suppress(group.Failed):  # rank 0 has heard of it too
                    self._call(first, second[0], {**second[1], **own})
        except group.Stranded:
            self._call("close", (), {})
            raise


def _announce(*message: Any) -> None:
    with contextlib.suppress(group.Stranded):  # the call itself will find that out
        group.exchange(message)
