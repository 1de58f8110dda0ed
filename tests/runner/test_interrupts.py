"""A case that is cut short may clean up, as torch does with the lock of a build."""

import os
import signal
import subprocess
import sys
import time

import pytest

BUILDING = """
import os, time

def building():
    open("lock", "w").close()
    try:
        time.sleep(600)
    finally:
        os.remove("lock")
        open("released", "w").close()
"""


def test_after_a_timeout(project):
    project.write("cases.py", BUILDING)
    assert "did not finish" in project.run("record", "cases.py", "--timeout", 2, code=2).stdout
    assert set(project.files()) == {"cases.py", "released"}


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_after_an_interrupt(project):
    project.write("cases.py", BUILDING)
    with subprocess.Popen([sys.executable, "-m", "reprodb", "record", "cases.py"]) as command:
        while command.poll() is None and not (project.path / "lock").exists():
            time.sleep(0.05)
        command.send_signal(signal.SIGTERM)
    assert command.returncode == 143 and set(project.files()) == {"cases.py", "released"}
