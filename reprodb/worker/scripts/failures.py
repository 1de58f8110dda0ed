"""What to say when a script raises."""

from __future__ import annotations

import bdb

from reprodb.worker.guard.uploads import Refused


def explained(error: BaseException, text: str, again: bool) -> str:
    """`text` is the error in words. With `again`, an earlier run in this process got through."""
    raised = f"The script raised {text.rstrip('.')}."
    if isinstance(error, bdb.BdbQuit) or (isinstance(error, EOFError) and "reading a line" in text):
        return "The script waits for input, and gets none. Give it an argument that skips that."
    if Refused.__name__ in text or "reprodb refused" in text:
        return (
            f"{raised} A script may download, but not report or upload anything. Give it an "
            "argument that turns its tracker off."
        )
    if "Permission denied" in text:
        return (
            f"{raised} A script may not change your files, and reprodb cannot redirect the writes "
            "of this library or program. Give it an argument that turns that output off."
        )
    if again:
        return (
            f"{raised} Its first run got through, so it cannot repeat in one process. Look for "
            "something that it registers with a library, and do that only if it has not been done."
        )
    return raised
