"""Taking a source's entries through the command line, in throwaway projects."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.outside import edits
from benchmarks.outside.edits import BUGS, SOUND, Row, Scales
from benchmarks.outside.sources import SOURCES
from reprodb.schema import dtypes
from reprodb.schema.records import ERROR, Record
from reprodb.store.folder import Store

ROOT = Path(__file__).parents[2]
OLD_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}


class Unavailable(Exception):
    """A source that could not be imported, or a command that gave no report."""


def witness_problem(golden: Record) -> str | None:
    """Why a golden has no trusted witness, if it needs one."""
    facts = golden.measurement
    if facts and facts.witness_problem:
        return facts.witness_problem
    floats = {n: f for n, f in golden.tensors.items() if dtypes.is_float(f.dtype) and f.numel}
    if floats and not (facts and facts.witness):
        return f"none was run, and the narrowest dtype is {facts and facts.precision}"
    lacking = [name for name, fingerprint in floats.items() if fingerprint.floor is None]
    return f"it has no value for {', '.join(lacking[:3])}" if lacking else None


def _execute(
    command: Sequence[str], folder: Path, variables: Mapping[str, str], given: str = ""
) -> subprocess.CompletedProcess[str]:
    own = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    inherited = {name: value for name, value in os.environ.items() if name not in OLD_CPU}
    environment = {**inherited, **own, **variables}
    return subprocess.run(
        command, cwd=folder, env=environment, input=given, capture_output=True, text=True
    )


def _last_words(finished: subprocess.CompletedProcess[str]) -> str:
    return finished.stderr.strip().rpartition("\n")[2] or f"exit code {finished.returncode}"


def survey(source: str, python: str, patterns: Sequence[str], done: Collection[str]) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        question = {"module": SOURCES[source].module, "patterns": patterns, "done": list(done)}
        given = json.dumps({**question, "answer": str(answer)})
        command = [python, "-m", "benchmarks.outside.survey"]
        finished = _execute(command, Path(folder), {"PYTHONHASHSEED": "0"}, given)
        if not answer.exists():
            raise Unavailable(f"it could not be loaded ({_last_words(finished)})")
        return [{"source": source, **row} for row in json.loads(answer.read_text())]


def _brief(outcome: Row) -> Row:
    """What the log keeps of one case's report."""
    brief = {key: outcome[key] for key in ("verdict", "cause", "message", "notes", "warnings")}
    if changed := [tensor for tensor in outcome["tensors"] if tensor["verdict"] == "changed"]:
        brief["tensor"] = {key: changed[0][key] for key in ("name", "rule", "error", "allowance")}
    if outcome["verdict"] == ERROR:
        brief["details"] = outcome["details"]
    return {key: value for key, value in brief.items() if value}


def _try(folder: Path, module: str, python: str, rows: list[Row]) -> None:
    """Add to each row what reprodb made of it."""
    cases = edits.named(rows)

    def reprodb(verb: str, scales: Scales, variables: Mapping[str, str]) -> dict[str, Row]:
        (folder / "cases.py").write_text(edits.case_file(module, cases, scales))
        command = [sys.executable, "-m", "reprodb", verb, "cases.py", "--json", "--python", python]
        finished = _execute(command, folder, variables)
        try:
            outcomes = {each["name"]: each for each in json.loads(finished.stdout)["cases"]}
        except (ValueError, KeyError):
            raise Unavailable(f"`reprodb {verb}` failed ({_last_words(finished)})") from None
        # A fault in importing the file is reported once, under the file's name.
        return {name: _brief(outcomes.get(name) or outcomes["cases.py"]) for name in cases}

    (folder / "pyproject.toml").write_text("[tool.reprodb]\n")
    for name, outcome in reprodb("record", SOUND, {}).items():
        cases[name]["record"] = outcome
        if outcome["verdict"] != ERROR:
            (golden,) = Store(folder / "golden").records(name)
            cases[name].update(no_witness=witness_problem(golden), checks={})
    checks = {"old CPU": (SOUND, OLD_CPU), **{bug: (scales, {}) for bug, scales in BUGS.items()}}
    for label, (scales, variables) in checks.items():
        for name, outcome in reprodb("check", scales, variables).items():
            if "checks" in cases[name]:
                cases[name]["checks"][label] = outcome


def run(
    source: str, python: str, patterns: Sequence[str] = ("*",), done: Collection[str] = ()
) -> Iterator[Row]:
    """A row for each entry that matches a pattern and is not `done`."""
    rows = survey(source, python, patterns, done)
    yield from (row for row in rows if "not_a_case" in row)
    cases = [row for row in rows if "not_a_case" not in row]
    shards = math.ceil(len(cases) / SOURCES[source].shard)
    for shard in (cases[start::shards] for start in range(shards)):
        with tempfile.TemporaryDirectory() as folder:
            _try(Path(folder), SOURCES[source].module, python, shard)
        yield from shard
