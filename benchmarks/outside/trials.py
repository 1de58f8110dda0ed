"""Taking entries through the command line, in a throwaway project."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.outside import edits
from benchmarks.outside.edits import BUGS, SOUND, Row, Scales
from reprodb.schema import dtypes
from reprodb.schema.records import CHANGED, ERROR, Record
from reprodb.store.folder import Store
from reprodb.verdict.noise import NoiseModel
from reprodb.verdict.results import some

ROOT = Path(__file__).parents[2]
OLD_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}


class Unavailable(Exception):
    """A source that could not be imported, or a command that gave no report."""


def witness(golden: Record) -> Row:
    """Why a golden needs no witness, or has none that is trusted. Empty if it has one."""
    noise = NoiseModel(golden)
    floats = {n: f.dtype for n, f in golden.tensors.items() if dtypes.is_float(f.dtype) and f.numel}
    if not floats:
        return {"needs_no_witness": "no float in its results"}
    if dtypes.coarsest(noise.precision, *floats.values()) == "float64":
        return {"needs_no_witness": "float64 already"}
    doubted: dict[str, list[str]] = {}
    for name, why in noise.doubts().items():
        if name in floats:
            doubted.setdefault(why, []).append(name)
    reasons = [f"{why} ({some(names)})" for why, names in doubted.items()]
    return {"no_witness": "; ".join(reasons)} if reasons else {}


def _execute(
    label: str, command: Sequence[str], folder: Path, variables: Mapping[str, str], given: str = ""
) -> subprocess.CompletedProcess[str]:
    own = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    inherited = {name: value for name, value in os.environ.items() if name not in OLD_CPU}
    environment, started = {**inherited, **own, **variables}, time.monotonic()
    finished = subprocess.run(
        command, cwd=folder, env=environment, input=given, capture_output=True, text=True
    )
    print(f"  {label}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    return finished


def _last_words(finished: subprocess.CompletedProcess[str]) -> str:
    return finished.stderr.strip().rpartition("\n")[2] or f"exit code {finished.returncode}"


def _survey(
    folder: Path, python: str, done: Mapping[str, list[str]], patterns: Sequence[str]
) -> list[Row]:
    answer = folder / "survey.json"
    given = json.dumps({"done": done, "patterns": patterns, "answer": str(answer)})
    finished = _execute("survey", [python, "-m", "benchmarks.outside.survey"], folder, {}, given)
    if not answer.exists():
        raise Unavailable(
            f"the survey failed ({_last_words(finished)}). Install the `dev` extra, and give "
            "--vision-python an interpreter that has timm and torchvision."
        )
    return json.loads(answer.read_text())


def _brief(outcome: Row) -> Row:
    """What the log keeps of one case's report."""
    brief = {key: outcome[key] for key in ("verdict", "cause", "message", "notes", "warnings")}
    if changed := [tensor for tensor in outcome["tensors"] if tensor["verdict"] == CHANGED]:
        brief["tensor"] = {key: changed[0][key] for key in ("name", "rule", "error", "allowance")}
    if outcome["verdict"] == ERROR:
        brief["details"] = outcome["details"]
    return {key: value for key, value in brief.items() if value}


def _reprodb(
    label: str,
    words: Sequence[str],
    folder: Path,
    cases: Mapping[str, Row],
    scales: Scales = SOUND,
    variables: Mapping[str, str] | None = None,
) -> dict[str, Row]:
    files = {name: f"{name}.py" for name in cases}
    for name, file in files.items():
        (folder / file).write_text(edits.case_file(name, cases[name], scales))
    command = [sys.executable, "-m", "reprodb", *words, "--json", *files.values()]
    finished = _execute(label, command, folder, variables or {})
    try:
        outcomes = {each["name"]: each for each in json.loads(finished.stdout)["cases"]}
        # A fault in importing a file is reported under the file's name.
        return {name: _brief(outcomes.get(name) or outcomes[files[name]]) for name in cases}
    except (ValueError, KeyError):
        raise Unavailable(f"`reprodb {words[0]}` failed ({_last_words(finished)})") from None


def _try(folder: Path, options: Sequence[str], cases: Mapping[str, Row]) -> None:
    """Add to each row what reprodb made of it."""
    (folder / "pyproject.toml").write_text("[tool.reprodb]\n")
    store, recorded = Store(folder / "golden"), {}
    for name, outcome in _reprodb("record", ["record", *options], folder, cases).items():
        cases[name]["record"] = outcome
        if outcome["verdict"] != ERROR:
            (golden,) = store.records(name)
            recorded[name] = cases[name]
            recorded[name].update(witness(store.load(golden)), checks={})
    checks = {"old CPU": (SOUND, OLD_CPU), **{bug: (scales, {}) for bug, scales in BUGS.items()}}
    for label, how in checks.items() if recorded else ():
        for name, outcome in _reprodb(label, ["check", *options], folder, recorded, *how).items():
            recorded[name]["checks"][label] = outcome


def run(
    python: str, done: Mapping[str, list[str]], patterns: Sequence[str], jobs: int
) -> list[Row]:
    """A row for each entry that matches a pattern. `done` has each source's entries to leave out.

    The sources share one project, since every command spends ten seconds on their imports.
    """
    with tempfile.TemporaryDirectory() as folder:
        rows = _survey(Path(folder), python, done, patterns)
        if cases := edits.named([row for row in rows if "not_a_case" not in row]):
            _try(Path(folder), ["--python", python, "--jobs", str(jobs)], cases)
    return rows
