"""The guard in a Windows Python: this one, or the one under wine that WINDOWS_PYTHON names."""

import json
import os
import subprocess
import sys

import pytest
from conftest import REPOSITORY

from .conftest import everything, loop

PYTHON = sys.executable if os.name == "nt" else os.environ.get("WINDOWS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="set WINDOWS_PYTHON")

WRITING = """
    import ctypes, pathlib, shutil
    for _ in range(2):
        os.makedirs("runs", exist_ok=True)
    for folder in ("out", os.environ["ELSEWHERE"]):
        assert not os.path.exists(f"{folder}/new.pt")
        torch.save(torch.ones(1), f"{folder}/new.pt")
        assert os.path.isfile(f"{folder}/new.pt") and shutil.disk_usage(folder).total
        assert pathlib.Path(folder, "best.pt").read_text() == "mine"
        shutil.copy2(f"{folder}/new.pt", f"{folder}/best.pt")
        assert torch.load(f"{folder}/best.pt") == 1
        open(f"{folder}/log.txt", "a").write("+")
        shutil.rmtree(f"{folder}/old")
    assert ctypes.windll.kernel32.DeleteFileW("out/large.pt") and not os.path.exists("out/large.pt")
    print(file=open(os.devnull, "w"))
    assert os.path.isdir(os.environ["WINDIR"]) and os.listdir(os.environ["WINDIR"])
"""


def test_a_script_records_and_changes_nothing(project, tmp_path):
    def reprodb(*words):
        variables = {"PYTHONPATH": str(REPOSITORY), "ELSEWHERE": str(tmp_path / "elsewhere")}
        command = [PYTHON, "-m", "reprodb", *words, "--json"]
        done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True)
        return json.loads(done.stdout)["cases"][0]

    for folder in ("out", "../elsewhere"):
        for name in ("best.pt", "log.txt", "old/1.pt"):
            project.write(f"{folder}/{name}", "mine")
    project.write("out/large.pt", "mine" * 2**22)
    project.write("train.py", loop(WRITING))
    before, recording = everything(tmp_path), ["record", "--script=train.py", "--steps=2"]
    assert "--trust-script" in reprodb(*recording)["message"]
    recorded = reprodb(*recording, "--trust-script")
    assert recorded["action"] == "created", recorded["message"] + recorded["details"]
    assert reprodb("check", "--trust-script")["verdict"] == "identical"
    assert everything(tmp_path) == before
