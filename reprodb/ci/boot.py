"""Run by path in the workflow's Python, where neither reprodb nor its dependencies need be.

What is missing goes into a private folder that only this process imports from. Cases run in a
worker, which sees the environment exactly as the workflow made it.
"""

from __future__ import annotations

import glob
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata

# The dependencies in pyproject.toml, less numpy: that is under test, and never installed here.
NEEDED = {"click": "8.1", "h5py": "3.8", "packaging": "21", "requests": "2.28", "tomli": "2"}
NEEDED["filelock"] = "3.4"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def missing(records: bool) -> list[str]:
    """Requirements that are absent or too old. Only reading `records` takes h5py."""
    found = []
    for name, least in NEEDED.items():
        unused = {"tomli": sys.version_info >= (3, 11), "h5py": not records, "filelock": True}
        if unused.get(name):
            continue
        try:
            if _numbers(metadata.version(name) or "0") >= _numbers(least):
                continue
        except metadata.PackageNotFoundError:
            pass
        found.append(f"{name}>={least}")
    return found


def _installer() -> list[str]:
    """pip, even in an environment that uv made without it."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-I", "-m", "pip", "install"]
    if shutil.which("uv"):
        return ["uv", "pip", "install", "--python", sys.executable]
    bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled", "pip-*.whl")
    wheels = glob.glob(bundled) or glob.glob("/usr/share/python-wheels/pip-*.whl")
    pip = [os.path.join(wheels[0], "pip")] if wheels else ["-m", "pip"]
    return [sys.executable, "-I", *pip, "install"]


def _install(requirements: list[str], private: str) -> None:
    alone = [name for name in requirements if name.startswith("h5py")]  # it would bring a numpy
    for names, flags in ((alone, ["--no-deps"]), (sorted(set(requirements) - set(alone)), [])):
        if not names:
            continue
        command = [*_installer(), "--quiet", "--only-binary=:all:", "--target", private, *flags]
        done = subprocess.run([*command, *names], capture_output=True, text=True, errors="replace")
        if done.returncode:
            last = (done.stderr.strip().splitlines() or ["no message"])[-1]
            _stop(f"Cannot install {', '.join(names)} ({last}). Install them in an earlier step.")
    importlib.invalidate_caches()


def _stop(message: str) -> None:
    print(f"::error title=reprodb::{message.replace('%', '%25')}")
    with open(os.environ.get("GITHUB_OUTPUT") or os.devnull, "a", encoding="utf-8") as file:
        file.write("verdict=error\n")
    raise SystemExit(2)


def _start(step: str) -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    if sys.version_info[:2] < (3, 10):
        _stop("reprodb needs Python 3.10 or later. Choose one with actions/setup-python.")
    temporary = os.environ.get("RUNNER_TEMP") or tempfile.mkdtemp()
    private = os.path.join(temporary, f"reprodb-packages-{sys.implementation.cache_tag}")
    sys.path.insert(0, private)
    if step == "check":
        runs_cases = all(map(importlib.util.find_spec, ("torch", "numpy")))
        _install(missing(runs_cases and not os.environ.get("REPRODB_COMBINE")), private)
    # The Action's own copy wins over an installed reprodb. Its folder then leaves the path again.
    sys.path.insert(0, os.path.dirname(os.path.dirname(here)))
    importlib.import_module("reprodb")
    del sys.path[0]
    raise SystemExit(importlib.import_module("reprodb.ci.action").main(step))


if __name__ == "__main__":
    _start(sys.argv[1])
