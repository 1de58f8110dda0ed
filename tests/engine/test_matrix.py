"""`check` over several interpreters and settings, with real torch."""

import signal
import subprocess
import sys
import time

import pytest
from conftest import torch_release

import reprodb
from reprodb import api, config
from reprodb.engine import assignments
from reprodb.engine.check import check_case
from reprodb.engine.journal import Journal
from reprodb.errors import ReprodbError

CASES = """
import os
import time
from pathlib import Path

import torch
from reprodb import portable_fill


def a_total():
    return torch.sum, portable_fill(torch.empty(400_000), key="")


def b_racy():
    if torch.get_num_threads() > 1 and "HANG" in os.environ:
        Path("hanging").touch()
        time.sleep(600)

    def model(x):
        jitter = int.from_bytes(os.urandom(4), "little") * (torch.get_num_threads() > 1)
        return x * (1 + 2.0**-23 * torch.tensor([jitter >> i & 1 for i in range(32)]))

    return model, torch.ones(32)
"""


def test_an_interrupted_matrix_resumes_and_then_blames_threads(project, monkeypatch):
    project.write("cases.py", CASES)
    project.run("record", "cases.py", env={"OMP_NUM_THREADS": "1"})
    words = ["check", "--save", "--set", "threads=1,2"]
    with monkeypatch.context() as patch:
        patch.setenv("HANG", "1")
        process = subprocess.Popen(
            [sys.executable, "-m", "reprodb", *words, "--jobs", "1"],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    while not (project.path / "hanging").exists():
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130

    document = project.json(*words, "--jobs", "2")
    assert document["resumed"] == 3
    assert [case["environment"]["threads"] for case in document["cases"]] == [1, 1, 2, 2]
    assert len(list(project.path.glob("golden/*/runs/*.json"))) == 4
    assert not list(project.path.glob("golden/.cache/matrix-*"))

    history = project.json("breaks")
    found = [(b["case"], b["verdict"], b["changes"], b["certain"]) for b in history["breaks"]]
    assert found == [("a_total", "rounding", {"threads": [1, 2]}, True)]
    assert [item["case"] for item in history["nondeterministic"]] == ["b_racy"]


def test_a_saved_run_is_not_reused_once_a_data_file_changes_its_bits(project):
    project.write("factor.txt", "2")
    model = "lambda x: x * float(open('factor.txt').read())"
    project.write("cases.py", f"import torch\ndef case():\n    return {model}, torch.ones(3)\n")
    assert reprodb.record("cases.py:case")
    context, job = api.prepare(config.load(), "cases.py:case", None, None, None)
    journal = Journal(context.project, "command")
    journal.note("here", job, check_case(context, job, save_to=context.store).saved)
    assert journal.recall(context, "here", job).verdict == "identical"
    project.write("factor.txt", "3")
    assert journal.recall(context, "here", job) is None


@pytest.mark.releases
def test_a_broken_interpreter_does_not_stop_the_others(project):
    project.write("broken", "#!/bin/sh\nexit 1\n")
    (project.path / "broken").chmod(0o755)
    old, new, case = torch_release("2.1.2"), torch_release("2.14.1"), "resize_bicubic_image"
    project.run("record", f"reprodb.atlas:{case}", "--python", new)
    printed = project.run("check", "--save", "--python=./broken", "--python", old, code=2).stdout
    assert "stopped while importing torch" in printed and "Saved 1 run." in printed
    (item,) = project.json("breaks")["breaks"]
    assert item["verdict"] == "changed" and item["changes"]["torch"][1] == "2.14.1"
    assert "python" in item["changes"] and not item["certain"]


def test_settings_multiply():
    assert assignments.expand(
        ["OMP_NUM_THREADS=1,2,1", "deterministic=true", "MKL_CBWR=unset"]
    ) == [{"threads": threads, "deterministic": True, "MKL_CBWR": None} for threads in (1, 2)]


@pytest.mark.parametrize("text", ["threads", "threads=", "threads=1,,2", "threads=0", "=1"])
def test_a_malformed_setting_is_refused(text):
    with pytest.raises(ReprodbError, match="threads"):
        assignments.expand([text])


@pytest.mark.parametrize("text", ["thread=2", "MY_VARIABLE=1", "cpu_capability=avx9"])
def test_a_setting_that_would_leave_no_trace_is_refused(text):
    facts = {"torch": "2.5.1", "threads": 1, "cpu_capability": "AVX2"}
    with pytest.raises(ReprodbError, match=text.partition("=")[0]):
        assignments.require_effect(assignments.expand([text])[0], facts)
