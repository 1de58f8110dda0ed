"""Capture the rule's questions while a command runs, ask them again, or compare checkouts."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.same_answers import commands, questions


def capture(folder, command):
    paths = [str(Path(__file__).resolve().with_name("hook")), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "CAPTURED_QUESTIONS": str(Path(folder).resolve()),
    }
    return subprocess.call(command, env={**os.environ, **variables})


def asked_again(question):
    from reprodb.schema.terms import Terms
    from reprodb.verdict import rule

    asked = [question[key] for key in ("tolerances", "obtainable", "command")]
    try:
        answer = rule.judge(*question["records"], *asked, Terms(**question["terms"]))
    except Exception as error:
        return {"raised": str(error)}
    return questions.in_plain(answer)


def differences(old, new, where=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted({*old, *new}):
            yield from differences(old.get(key), new.get(key), f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif repr(old) != repr(new):  # so that NaN equals NaN
        yield f"{where}: {old!r:.200} -> {new!r:.200}"


def replay(folder):
    count = other = 0
    for question in questions.read(folder):
        count += 1
        if found := list(differences(question["answer"], asked_again(question))):
            other += 1
            print(question["test"] or question["records"][0].case, *found[:3], sep="\n    ")
    assert "torch" not in sys.modules
    print(f"{other} of {count:,} answers differ")
    return bool(other)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["capture", "replay", "commands"])
    parser.add_argument("folder", help="of the questions; for commands, the other checkout")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="for capture, as scripts/test")
    args = parser.parse_args()
    if args.action == "capture":
        return capture(args.folder, args.command)
    if args.action == "replay":
        return replay(args.folder)
    return commands.compare(Path(args.folder).resolve())


sys.exit(main())
