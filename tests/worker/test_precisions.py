"""Restoring torch's precision switches leaves no trace in what later writes do."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import REPOSITORY, torch_release

import reprodb
from reprodb.worker.process import switches

RELEASES = [pytest.param(r, marks=pytest.mark.releases) for r in ("2.1.2", "2.14.1")]
CUDNN = re.compile(r"cudnn\.(allow_tf32|conv|rnn)")


def beside_cudnn(answers):
    return {getter: answer for getter, answer in answers.items() if not CUDNN.search(getter)}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("release", [None, *RELEASES])
def test_later_writes_act_as_in_an_untouched_process(release):
    python = torch_release(release) if release else sys.executable
    done = subprocess.run(
        [python, Path(__file__).with_name("precision_writes.py")],
        env={**os.environ, "PYTHONPATH": str(REPOSITORY)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    trials = json.loads(done.stdout)
    assert sum(trial["restored"] for trial in trials) > len(trials) / 2
    for trial in trials:
        touched, untouched = trial["touched"], trial["untouched"]
        assert touched[0] == untouched[0], trial
        if trial["restored"]:
            assert touched == untouched, trial
        else:  # torch cannot put cuDNN's two back as they start, so a worker is replaced
            assert any(map(CUDNN.search, trial["undone"])), trial
            assert list(map(beside_cudnn, touched)) == list(map(beside_cudnn, untouched)), trial


def test_a_case_leaves_the_callers_global_switch_in_charge(project, own_switches):
    def case():
        torch.set_float32_matmul_precision("medium")
        return torch.sin, torch.ones(2)

    torch.backends.fp32_precision = "ieee"
    assert reprodb.record(case)
    assert switches.value("matmul_precision") == "highest"
    torch.backends.fp32_precision = "tf32"
    assert switches.value("matmul_precision") == "high"


MIXED_STYLES = """
import torch


def first_in_the_old_style():
    torch.backends.cudnn.allow_tf32 = False
    return torch.sin, torch.ones(2)


def then_in_the_new_style():
    torch.backends.fp32_precision = "ieee"
    return torch.sin, torch.ones(2)
"""


def test_one_cases_old_style_does_not_disable_the_next_ones_new_style(project):
    project.write("cases.py", MIXED_STYLES)
    recorded = project.cases("record", "cases.py", "--jobs", 1)
    assert [case["environment"]["cudnn_tf32"] for case in recorded.values()] == [False, False]
