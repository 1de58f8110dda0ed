"""Verdicts for the history, which keeps hashes and past answers in place of whole records."""

from __future__ import annotations

from collections.abc import Iterable

from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING


def of_hashes(old: str, new: str) -> str | None:
    """None if only the records can tell."""
    return IDENTICAL if old == new else None


def of_other_bits(cause: str | None) -> str:
    return CHANGED if cause else ROUNDING


def of_some_tensors(whole: str, kept: Iterable[str]) -> str:
    """From a case's verdict, and the verdicts of just some of the tensors that moved."""
    if whole == CHANGED and all(verdict == ROUNDING for verdict in kept):
        return ROUNDING
    return whole
