"""What to say when a script raises, or does not take its steps."""

from __future__ import annotations

import bdb

from reprodb.errors import CaseError
from reprodb.worker.guard.uploads import Refused
from reprodb.worker.scripts.launching import Launcher

_HOW_IT_SEES = "reprodb sees the optimizers that derive from torch.optim.Optimizer, in its process."


def too_short(exit_code: object, done: int, wanted: int, has_optimizer: bool) -> CaseError:
    ending = f"exited with {exit_code!r}" if exit_code else "ended"
    if done:
        return CaseError(
            f"The script {ending} after {done} of {wanted} optimizer steps. Let it train for "
            f"longer, or record it with --steps {done}."
        )
    if exit_code:
        return CaseError(
            f"The script {ending} before its first optimizer step. Check its arguments."
        )
    made = "its optimizer never stepped" if has_optimizer else "it made no optimizer"
    return CaseError(
        f"The script ended, and {made}. Give it the arguments to train. {_HOW_IT_SEES}"
    )


def never_steps(backwards: int) -> CaseError:
    return CaseError(
        f"The script made {backwards:,} backward passes without an optimizer step. A GradScaler "
        f"may be skipping every step. {_HOW_IT_SEES}"
    )


def explained(error: BaseException, text: str, launcher: Launcher) -> str:
    """`text` is the error in words."""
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
    if "No such file" in text and launcher.wrote and not launcher.finished:
        return (
            f"{raised} If the script made that file or folder itself, it is in a private layer "
            "that this library cannot see. Give it an argument that turns that output off."
        )
    if launcher.finished:
        return (
            f"{raised} Its first run got through, so it cannot repeat in one process. Look for "
            "something that it registers with a library, and do that only if it has not been done."
        )
    return raised
