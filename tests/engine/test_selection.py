"""Which cases a command's words select."""

import pytest
import torch

import reprodb
from reprodb import ReprodbError, config
from reprodb.engine import jobs
from reprodb.engine.context import Context
from reprodb.goldens.record import record_case
from reprodb.runner import InProcess

CASES = """
import os, torch
def first():
    torch.backends.cudnn.benchmark = odd = "ODD" in os.environ
    return lambda x: x.sin() + odd, torch.ones(3)
def second(): return torch.cos, torch.ones(3)
"""


@pytest.fixture
def plan(project):
    project.write("cases.py", CASES)
    for dtype in (None, "bfloat16"):
        reprodb.record("cases.py:first", dtype=dtype)
    reprodb.record((torch.sin, torch.ones(3)), name="scripted")

    def select(*words, dtype=None, recording=False):
        context = Context(config.load(), InProcess(project.path))
        found = jobs.plan(context, words, dtype, recording=recording)
        found.context, found.labels = context, [job.label for job in found.jobs]
        found.errors = {outcome.name: outcome.comparison.message for outcome in found.failures}
        return found

    return select


@pytest.mark.parametrize(
    ("words", "options", "labels"),
    [
        ([], {}, ["first", "first@bfloat16"]),
        (["FIRST"], {}, ["first", "first@bfloat16"]),
        (["*@bf*"], {}, ["first@bfloat16"]),
        (["first"], {"dtype": "float16"}, ["first@float16"]),
        (["cases.py"], {}, ["first", "first@bfloat16", "second"]),
        (["cases.py"], {"recording": True}, ["first", "second"]),
        (["cases.py:second", "first@bfloat16"], {"recording": True}, ["second", "first@bfloat16"]),
    ],
)
def test_words_select_variants(plan, words, options, labels):
    found = plan(*words, **options)
    assert (found.labels, found.errors) == (labels, {})


def test_a_misspelt_name_never_passes(plan, project):
    with pytest.raises(ReprodbError, match="no case 'frist'"):
        plan("first", "frist")
    project.write("pyproject.toml", '[tool.reprodb]\ntargets = ["gone.py"]\n')
    assert "gone.py" in plan("first", "frist").errors and not plan("first").errors


def test_a_misspelt_table_is_an_error(plan, project):
    project.write("pyproject.toml", "[tool.reprodb.cases.frist]\nrtol = 0\n")
    assert "Did you mean 'first'" in plan().errors["frist"]


def test_a_case_left_to_python_is_an_error_only_when_asked_for(plan):
    assert plan().left == {"scripted": "python"} and "scripted" in plan("scripted").errors


def test_a_case_whose_only_manifest_is_damaged_asks_for_its_target(plan, project):
    next(project.path.glob("golden/scripted/*.json")).write_text("")
    assert "FILE.py:FUNCTION" in plan(recording=True).errors["scripted"]


def test_an_exception_becomes_the_baseline_only_when_named(plan, monkeypatch):
    monkeypatch.setenv("ODD", "1")
    assert reprodb.record("cases.py:first", accept=True, here=True)
    for words, action in ([[], "unchanged"], [["cases.py"], "unchanged"], [["first"], "accepted"]):
        found = plan(*words, recording=True)
        assert record_case(found.context, found.jobs[0], accept=True).action == action
