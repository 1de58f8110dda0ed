"""Ending a script from inside one of its own calls."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterator


class Stop(BaseException):
    """Not an Exception, which the script's own code might catch."""


class Stopper:
    """A bare `except` catches even a Stop. Then every line of the script is made to raise one."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._frames: list[FrameType] = []
        self.has_stopped = False

    def stop(self) -> None:
        if self.has_stopped and not self._frames:
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if self._is_own(frame.f_code.co_filename):
                    self._frames.append(frame)
                frame = frame.f_back
            for frame in self._frames:
                self._trace(frame)
        self.has_stopped = True
        raise Stop

    def _trace(self, frame: FrameType) -> None:
        """Python drops a trace function that raises, and that is the moment to set another."""
        if frame in self._frames:
            frame.f_trace = tracer = functools.partial(_stop_at_a_line)
            weakref.finalize(tracer, self._trace, frame)
            sys.settrace(lambda *event: None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before = sys.gettrace()
        try:
            yield
        finally:
            frames, self._frames = self._frames, []
            for frame in frames:
                frame.f_trace = None
            if frames:
                sys.settrace(before)


def _stop_at_a_line(frame: FrameType, event: str, argument: Any) -> None:
    if event == "line":
        raise Stop
