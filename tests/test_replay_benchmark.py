"""The replay benchmark on a small repository made here, and how it counts."""

import json

import pytest
from click.testing import CliRunner
from conftest import Project

from benchmarks.replay import labels, tables
from benchmarks.replay.__main__ import main
from benchmarks.replay.repositories import REPOSITORIES, Repository

MODEL = """
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.mlp(self.norm(x))
"""
CASES = """
import torch
from model import Block


def block():
    return {"model": Block().eval(), "inputs": (torch.randn(4, 8),)}
"""
EDITS = [
    ("from torch", "# A block.\nfrom torch", None),
    ("self.norm", "self.before", "refactor"),
    ("nn.GELU()", "nn.SiLU()", "change"),
    ("nn.SiLU()", "nn.Missing()", None),
    ("nn.Missing()", "nn.SiLU()", None),
]


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Runs the command, with that repository in nanoGPT's place. Gives the `all` column."""
    project = Project(tmp_path / "clone")
    project.write("model.py", MODEL)
    first, lines = project.commit(), ["repository,commit,case,kind,reason"]
    for old, new, kind in EDITS:
        project.edit("model.py", old, new)
        commit = project.commit()
        lines += [f"nanoGPT,{commit[:7]},*,{kind},"] if kind else []
    project.write("README.md", "This commit leaves the model alone.")
    cases, call = tmp_path / "cases.py", r"self\.mlp\(.*\)"
    cases.write_text(CASES)
    repository = Repository("", first, project.commit(), ("model.py",), "model.py", cases, call)
    monkeypatch.setitem(REPOSITORIES, "nanoGPT", repository)
    monkeypatch.setattr(labels, "FILE", tmp_path / "labels.csv")
    labels.FILE.write_text("\n".join(lines))

    def run(*words):
        source = ["--repository=nanoGPT", f"--source=nanoGPT={project.path}"]
        result = CliRunner().invoke(main, [*source, *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        rows = [line.split("|") for line in result.output.splitlines() if line.startswith("|")]
        return {row[1].strip(): int(row[-2]) for row in rows[2:] if int(row[-2])}

    return run


def test_a_rename_is_red_until_refactors_are_allowed_and_its_slips_always_are(replay, tmp_path):
    log = tmp_path / "log.jsonl"
    both = {"commits": 5, "checks": 5, "could not run": 2, "true alarms": 1, "slips planted": 2}
    strict = replay("--without-refactors", f"--log={log}")
    assert strict.items() >= {**both, "red checks": 2}.items()
    assert "slips missed" not in strict
    allowed = replay(f"--log={log}")
    assert allowed == {**both, "red checks": 1, "proven refactors": 1}

    lines = log.read_text().splitlines()
    log.write_text("\n".join(lines[:-2]) + "\n")
    assert replay(f"--log={log}") == allowed
    commits = [json.loads(line)["commit"] for line in log.read_text().splitlines()]
    assert commits == [json.loads(line)["commit"] for line in lines]


@pytest.mark.parametrize(
    ("label", "passed", "function", "counted"),
    [
        (None, True, "same", []),
        (None, False, "changed", ["red checks", "red, with no label"]),
        ("change", False, "changed", ["red checks", "true alarms"]),
        (
            "change",
            False,
            "unknown",
            ["red checks", "true alarms", "true alarms, function unknown"],
        ),
        (
            "change",
            False,
            "same",
            ["red checks", "true alarms", "changes called the same function"],
        ),
        ("initialiser", False, "same", ["red checks", "true alarms"]),
        ("initialiser", True, "same", ["wrong passes"]),
        ("refactor", False, "same", ["red checks", "false alarms", "refactors with no slip"]),
        ("refactor", False, "unknown", ["red checks", "undecided", "refactors with no slip"]),
    ],
)
def test_the_label_decides_whether_an_alarm_is_true(label, passed, function, counted):
    check = {"passed": passed, "function": function, "refactor": None}
    assert list(tables.findings(check, label)) == ["checks", *counted]


@pytest.mark.parametrize(("passed", "function"), [(True, "unknown"), (False, "same")])
def test_a_slip_that_passes_or_is_called_the_same_function_is_missed(passed, function):
    slips = {"epsilon": {"passed": passed, "function": function}}
    check = {"passed": True, "function": "same", "refactor": None, "slips": slips}
    assert list(tables.findings(check, "refactor")) == ["checks", "slips planted", "slips missed"]


def test_no_check_has_two_labels():
    known = labels.read()
    for label in known:
        assert label.repository in REPOSITORIES and label.reason
        cases = [other.case for other in known if other[:2] == label[:2]]
        assert cases == ["*"] or ("*" not in cases and cases.count(label.case) == 1)
