"""What to say when a script raises, or does not take its steps."""

from __future__ import annotations

import bdb
from typing import Sequence

from reprodb.errors import CaseError
from reprodb.worker.guard.uploads import Refused
from reprodb.worker.scripts.launching import Launcher

_HOW_IT_SEES = "reprodb sees the optimizers that derive from torch.optim.Optimizer, in its process."


def too_short(
    exit_code: object, done: int, wanted: int, has_optimizer: bool, checkpoints: Sequence[str]
) -> CaseError:
    ending = f"exited with {exit_code!r}" if exit_code else "ended"
    if done:
        what = f"{ending} after {done} of {wanted} optimizer steps"
        advice = f"Let it train for longer, or record it with --steps {done}."
    elif exit_code:
        what, advice = f"{ending} before its first optimizer step", "Check its arguments."
    else:
        made = "its optimizer never stepped" if has_optimizer else "it made no optimizer"
        what, advice = f"ended, and {made}", f"Give it the arguments to train. {_HOW_IT_SEES}"
    if checkpoints:
        advice = (
            f"It read {checkpoints[0]} first. If it resumes from that, record it with an output "
            f"folder that you do not train in. Otherwise: {advice}"
        )
    return CaseError(f"The script {what}. {advice}")


def never_steps(backwards: int, has_optimizer: bool) -> CaseError:
    why = "A GradScaler may be skipping every step." if has_optimizer else "It made no optimizer."
    return CaseError(
        f"The script made {backwards:,} backward passes without an optimizer step. {why} "
        + _HOW_IT_SEES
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
    if "No such file" in text and (started := launcher.guard.programs):
        return (
            f"{raised} It ran `{started[-1][:100]}`, and other programs may not write to your "
            "files. Have it use Python's own functions, such as os.makedirs."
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
