"""Talking to the runner: workflow commands, outputs and the job summary."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator

from reprodb.report.text import safe

_MESSAGE_CHARACTERS = 4000


def _escaped(text: str) -> str:
    # "##[" starts a command of the older kind, anywhere in a line.
    lines = (safe(line).replace("%", "%25").replace("##[", "## [") for line in text.split("\n"))
    return "%0A".join(lines)


def annotate(
    level: str, message: str, title: str = "reprodb", file: str = "", line: int = 0
) -> None:
    given = {"file": file, "line": str(line) if file and line else "", "title": title[:200]}
    properties = ",".join(
        f"{key}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in given.items()
        if value
    )
    print(f"::{level} {properties}::{_escaped(message[:_MESSAGE_CHARACTERS])}", flush=True)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Whatever is printed meanwhile, by any process, is only text to the runner."""
    word = secrets.token_hex(16)
    print(f"::stop-commands::{word}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{word}::", flush=True)


def set_outputs(**outputs: str) -> None:
    end = secrets.token_hex(16)
    _append("GITHUB_OUTPUT", "".join(f"{k}<<{end}\n{v}\n{end}\n" for k, v in outputs.items()))


def summarize(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown + "\n")


def _append(variable: str, text: str) -> None:
    with open(os.environ.get(variable) or os.devnull, "a", encoding="utf-8", newline="\n") as file:
        file.write(text)
