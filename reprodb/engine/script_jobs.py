"""From what follows --script to a job."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path, PurePosixPath

from reprodb.config import Project
from reprodb.engine import lineage
from reprodb.engine.context import Job
from reprodb.errors import ReprodbError
from reprodb.runner import torchrun
from reprodb.schema.case_names import split_variant
from reprodb.schema.records import Script
from reprodb.schema.script_steps import USUAL_STEPS

_PYTHON = re.compile(r"python[\d.]*(\.exe)?", re.IGNORECASE)
_RANKS = re.compile(r"--nproc[-_]per[-_]node(?:=(.*))?")
_SHELL = re.compile(r"[|&;]{1,2}|\d?>{1,2}(&\d)?|<")
_FORM = 'Write --script "train.py --lr 3e-4", or "-m package.train".'


def job(project: Project, typed: str, steps: int | None = None, name: str | None = None) -> Job:
    """It runs in the current folder, as it would if it were typed there."""
    words, ranks = _launched(_words(typed))
    if words[:1] == ["-m"] and len(words) > 1 and all(map(str.isidentifier, words[1].split("."))):
        stem = words[1].removesuffix(".__main__").rpartition(".")[2]
    elif words and words[0].lower().endswith(".py"):
        file = project.root / project.target(words[0])
        words[0] = Path(os.path.relpath(file, Path.cwd().resolve())).as_posix()
        stem = PurePosixPath(words[0]).stem
    else:
        raise ReprodbError(f"{typed!r} names no Python file or module to run. {_FORM}")
    folder = Path.cwd().resolve().relative_to(project.root).as_posix()
    script = Script(words, steps or USUAL_STEPS, folder)
    name = stem if name is None else name
    return Job(name, shlex.join(words), origin="script", ranks=ranks, script=script)


def to_record(project: Project, typed: str, steps: int | None, name: str | None) -> Job:
    """The steps stay as they were recorded, unless they are given."""
    found = job(project, typed, steps, name)
    assert found.script is not None
    if not re.fullmatch(r"\w[\w.-]{0,99}", found.name) or found.name.lower().endswith(".py"):
        raise ReprodbError(
            f"{found.name!r} cannot name a case. Give --name up to 100 letters, digits, _ and -."
        )
    known = lineage.read(project, split_variant(found.name)[0], brief=True)
    for baseline in known.baselines[:1]:
        if baseline.script is None:
            raise ReprodbError(
                f"There is a case named {found.name} already, and it is no script. Give --name."
            )
        found.script.steps = steps or baseline.script.steps
    return found


def _words(typed: str) -> list[str]:
    try:
        words = shlex.split(typed.replace("\\", "/") if os.name == "nt" else typed)
    except ValueError as error:
        raise ReprodbError(f"Cannot read the command {typed!r}: {error}. {_FORM}") from None
    if operator := next(filter(_SHELL.fullmatch, words), None):
        raise ReprodbError(f"No shell runs the script, so leave out {operator} and what follows.")
    if words and re.match(r"\w+=", words[0]):
        raise ReprodbError(f"Set {words[0]} before `reprodb`, and not inside --script.")
    return words


def _launched(words: list[str]) -> tuple[list[str], int | None]:
    """Without a leading `python` or `torchrun`, and with the ranks that torchrun would start."""
    if words and _PYTHON.fullmatch(os.path.basename(words[0])):
        words = words[1 + (words[1:2] == ["-u"]) :]
    if words[:2] == ["-m", "torch.distributed.run"]:
        words = ["torchrun", *words[2:]]
    if words[:1] != ["torchrun"]:
        return words, None
    words, ranks = words[1:], "1"
    while words and words[0].startswith("--"):
        option, *words = words
        if found := _RANKS.fullmatch(option):
            ranks = found[1] or (words.pop(0) if words else "")
        elif option not in ("--standalone", "--nnodes=1"):
            raise ReprodbError(
                f"reprodb starts the ranks itself, on this machine, so leave out {option}. Give "
                "torchrun only --nproc-per-node N."
            )
    return words, torchrun.valid(ranks)
