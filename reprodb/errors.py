"""Failures that are reported as a message, never as a traceback."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import Any, Iterable, Sequence


class ReprodbError(Exception):
    """Something could not be done. The message names the cause and the next step."""

    def __init__(self, message: str, details: str = "", *, remedy: str = "") -> None:
        """`remedy` is "record" or "accept", where doing that would end the error."""
        super().__init__(message)
        self.details, self.remedy = details, remedy


class CaseError(ReprodbError):
    """The user's case could not be imported, built or run."""

    def __init__(self, message: str, details: str = "", raised_at: Sequence[Any] = ()) -> None:
        super().__init__(message, details)
        self.raised_at = raised_at  # the project's file and line, if one is to blame


class Aborted(CaseError):
    """The case gave no answer at all: it ran out of time, or worse."""


class WorkerDied(Aborted):
    """The process running a case ended without answering."""


class StoreError(ReprodbError):
    """A stored file is damaged, or could not be read or written."""

    why = ""
    lost: Path | None = None  # the file, or a pattern for it, if a sound copy would end the error

    @property
    def reason(self) -> str:
        """What is wrong, without the advice that suits only the user's own goldens."""
        return (self.why or str(self)).rstrip(".")


class Unreadable(StoreError):
    """A record may be sound, but cannot be read here. Unlike damage, it is never recorded over."""


class Unwritable(StoreError):
    """A file could not be written, and nothing of it was left behind."""


def explained(error: Exception) -> str:
    if isinstance(error, (ReprodbError, OSError)):
        return str(error)
    return (
        f"reprodb itself failed ({type(error).__name__}: {error}). Please report it, with the "
        "traceback that REPRODB_DEBUG=1 prints."
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence offering the closest known word, or listing a few when none is close."""
    choices = sorted(set(known))
    folded = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), list(folded), n=1)
    if close:
        return f"Did you mean {folded[close[0]]!r}?"
    if not choices:
        return ""
    return f"Known: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else ''}."
