"""Whether a step's evidence settles its cause, and if not, the one run that would."""

from __future__ import annotations

import shlex
from typing import Any

from reprodb import environments
from reprodb.history.entries import Entry
from reprodb.history.run_groups import CONTENT, RunGroup
from reprodb.history.steps import Step
from reprodb.schema.case_names import split_variant
from reprodb.schema.records import Fact
from reprodb.schema.settings import SETTINGS


def doubt(step: Step, beyond_tolerance: bool = False) -> str | None:
    """None when the step's one change is certainly what moved the bits."""
    if len(step.changes) > 1:
        return f"{len(step.changes)} things changed together"
    sides = step.old, step.new
    if not all(side.repeats for side in sides):
        if any(side.tainted for side in sides):
            return "the same code differs from run to run under other settings"
        return "the case was not seen to repeat on both sides"
    if not all(side.entry.code for side in sides):
        return "no source file was hashed, so the code may differ too"
    if beyond_tolerance and "code" not in step.changes and not in_common(step.old, step.new):
        what = "uncommitted edits" if step.old.entry.commit == step.new.entry.commit else "commits"
        return f"the {what} differ too, and a file that is not Python may have changed"
    return None


def in_common(one: RunGroup, other: RunGroup) -> set[str]:
    """The checkouts that ran in both groups."""
    return {entry.checkout for entry in one.entries} & {entry.checkout for entry in other.entries}


def next_run(step: Step) -> dict[str, Any]:
    """The run to make: like the record `like`, but `with` these changes."""
    if len(step.changes) == 1:
        unproven = next((side for side in (step.old, step.new) if not side.repeats), None)
        if unproven is None and step.old.entry.code and step.new.entry.code:
            files = f"commit {(step.new.entry.commit or 'unknown')[:8]}"
            files += " and its uncommitted edits" * step.new.entry.dirty
            run = _run(step.old, {}, f"Run {files} with {environments.label(step.old.facts)}")
            return run | _by_target(step.new.entry)
        if unproven is None:
            return _run(step.new, {}, "Define the case in a file, and save a run on each side")
        return _run(unproven, {}, f"Save another run with {environments.label(unproven.facts)}")
    keys = list(step.changes)
    # Of two suspects, trying either decides, so take the easier. Of more, take the likeliest.
    easy = [key for key in keys if _forceable(key) or key == "code"]
    key = easy[0] if easy and len(keys) == 2 else keys[0]
    value = step.changes[key][1]
    if key in CONTENT:
        what = f"Run the newer {key} ({value}) with {environments.label(step.old.facts)}"
    else:
        rest = [f"{k} {_word(old)}" for k, (old, _) in step.changes.items() if k != key]
        what = f"Run {key} {_word(value)} with {', '.join(rest)}"
    return _run(step.old, {key: value}, what)


def _run(like: RunGroup, changed: dict[str, Fact], what: str) -> dict[str, Any]:
    forced = [f"--set={key}={_word(value)}" for key, value in changed.items() if _forceable(key)]
    command = shlex.join(["reprodb", "check", like.entry.case, "--save", *forced])
    return {"like": like.entry.id, "with": changed, "text": what, "command": command}


def _by_target(entry: Entry) -> dict[str, str]:
    """A commit is older than the golden recorded at it, and so may not know the case's name."""
    dtype = split_variant(entry.case)[1]
    words = ["reprodb", "check", entry.target, "--save", *([f"--dtype={dtype}"] if dtype else [])]
    return {"command": shlex.join(words)} if entry.target else {}


def _forceable(key: str) -> bool:
    return key in SETTINGS or key == "world_size"


def _word(value: Fact) -> str:
    return "unset" if value is None else str(value)
