"""A script that was given as a file of cases. Importing it would train it, with no guard."""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path
from typing import Any

from reprodb.schema.records import Script
from reprodb.worker.script.launch import Launcher
from reprodb.worker.script.stop import Stopper
from reprodb.worker.watch import hooks

_DEFINITIONS = (
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.ClassDef,
    ast.Assign,
    ast.AnnAssign,
)


def may_train(path: Path) -> bool:
    """Whether the file mentions training, and does more than define things as it is imported."""
    try:
        module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False  # importing it will say what is wrong
    names = {getattr(node, "attr", "") for node in ast.walk(module)}
    return bool(names & {"backward", "fit", "train"}) and any(map(_acts, module.body))


def _acts(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test):
        return False
    calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return calls and not isinstance(statement, _DEFINITIONS)


def trains_and_writes(launcher: Launcher, target: str, may_train_on: bool) -> bool:
    """Import it under guard. A file of cases may train a model, but has no cause to save one.

    Unless it `may_train_on`, its first step is enough: a script must not run without consent.
    """
    stopper = Stopper(launcher.loader.owns)

    class Steps(hooks.Watcher):
        any_taken = False

        def after_step(self, optimizer: Any) -> None:
            self.any_taken = True
            if not may_train_on or launcher.guard.has_written():
                stopper.stop()

    steps = Steps()
    with contextlib.suppress(BaseException), hooks.installed(steps):  # noqa: SIM117
        with launcher.prepared(Script([target], 0)), stopper.running():
            launcher.loader.cases(target)
    return stopper.has_stopped or (steps.any_taken and launcher.guard.has_written())
