"""`bisect` over real releases and real commits."""

import subprocess
import sys
import sysconfig
import zipfile

import pytest
from conftest import torch_release

from reprodb.diagnose.bisecting import installing
from reprodb.errors import ReprodbError

CASE = """
import torch
from library import scale


def scaled():
    return scale, torch.arange(64.0) / 7
"""
GOOD, BAD, BROKEN = (f"def scale(x):\n    return {body}\n" for body in ("x * 3", "x * 3.1", "y"))


def commits(project, *versions):
    """The case file is never committed, and the library is importable from the checkout."""
    project.write(".gitignore", "cases.py\n")
    project.write("cases.py", CASE)
    made = []
    for version in versions:
        project.write("src/library.py", version)
        made.append(project.commit())
    return made


def bisect(project, first, *options, **how):
    words = "bisect", "cases.py:scaled", "--commits", f"{first}..HEAD", *options
    return project.json(*words, env={"PYTHONPATH": f"{project.path / 'src'}:{sys.path[0]}"}, **how)


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)


def test_commits_are_searched_outside_the_checkout_and_broken_ones_skipped(project):
    made = commits(project, GOOD, GOOD, BROKEN, BAD, BAD)
    project.write("src/library.py", "work in progress")
    before = project.files()
    found = bisect(project, made[0])
    assert (found["last_good"]["commit"], found["first_bad"]["commit"]) == (made[1], made[3])
    assert found["skipped"] == [made[2][:8]] and not found["certain"]
    assert project.files() == before and project.git("rev-parse", "HEAD") == made[-1]
    assert len(project.git("worktree", "list").splitlines()) == 1


def test_a_reverted_change_is_found_only_by_scanning(project):
    made = commits(project, GOOD, BAD, GOOD)
    ends = bisect(project, made[0])
    assert (ends["status"], ends["first_bad"]) == ("unchanged", None) and "--all" in ends["message"]
    scan = bisect(project, made[0], "--all")
    assert scan["first_bad"]["commit"] == made[1] and scan["certain"]
    assert [boundary["reverts"] for boundary in scan["boundaries"]] == [False, True]


def test_a_case_that_differs_between_processes_has_no_culprit(project):
    made = commits(project, *["import os\ndef scale(x):\n    return x * os.getpid() ** 4.0\n"] * 2)
    found = bisect(project, made[0], "--bitwise", code=2)
    assert found["first_bad"] is None and "differs from itself" in found["message"]


@pytest.mark.releases
def test_built_releases_are_searched_without_a_download(project):
    torch_release("2.1.2"), torch_release("2.14.1")
    done = project.run("bisect", "reprodb.atlas:clamp_on_its_bounds", "--torch", "2.14,2.1")
    assert "first bad:   torch 2.14.1" in done.stdout and "grad.input.0" in done.stdout
    assert not done.stderr and not (project.path / "golden").exists()


@pytest.mark.releases
def test_one_interpreter_that_can_run_the_case_is_no_answer(project):
    pythons = [f"--python={torch_release(release)}" for release in ("2.1.2", "2.14.1")]
    found = project.json("bisect", "reprodb.atlas:rms_norm_small_bf16", *pythons, code=2)
    assert found["last_good"] is found["first_bad"] is None
    assert "RMSNorm" in found["steps"][0]["message"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ([], "Give one of"),
        (["--python", sys.executable], "Give one of"),
        (["--torch", "2.5"], "Give a range"),
        (["--torch", "2.5..2.6", "--with=--index-url=x"], "takes a package"),
        (["--commits", "HEAD"], "v1.2..HEAD"),
        (["--commits=--output=x..HEAD"], "no commit"),
        (["--commits", "HEAD..HEAD~1"], "does not come before"),
    ],
)
def test_bad_usage(project, options, advice):
    commits(project, GOOD, GOOD)
    assert advice in project.json("bisect", "cases.py:scaled", *options, code=2)["error"]


def test_nothing_is_downloaded_unasked(project, tmp_path):
    words = "bisect", "reprodb.atlas:gelu", "--torch", "2.5..2.7", "--installer", "pip"
    done = project.run(*words, env={"TORCH_ENVS": str(tmp_path / "envs")}, code=2)
    assert "2.5.1, 2.6.0, 2.7.1" in done.stderr and "--yes" in done.stderr
    assert not (tmp_path / "envs").exists()


def test_pip_builds_an_environment_once_and_a_failure_leaves_none(tmp_path, monkeypatch):
    for name, version in (("torch", "2.5.1"), ("numpy", "2.0")):  # empty stand-ins, by name only
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{name}.py", f"__version__ = {version!r}")
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("TORCH_ENVS", str(tmp_path / "envs"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    said, recipe = [], installing.Recipe("pip", "2.5.1")
    python = recipe.build(said.append)
    code = "import torch; print(torch.__version__)"
    assert subprocess.check_output([python, "-c", code], text=True) == "2.5.1\n"
    assert recipe.build(said.append) == python and len(said) == 1

    monkeypatch.setenv("PATH", "")
    missing = installing.Recipe("uv", "2.6.0")
    with pytest.raises(ReprodbError, match="Cannot run uv"):
        missing.build(said.append)
    assert not missing.home.exists()
    (missing.home / "theirs").mkdir(parents=True)
    with pytest.raises(ReprodbError, match="Move it aside"):
        missing.build(said.append)
    assert (missing.home / "theirs").exists()


def test_no_change_is_no_answer_when_the_last_stop_cannot_run(project):
    made = commits(project, GOOD, GOOD, BROKEN)
    found = bisect(project, made[0], code=2)
    assert (found["status"], found["skipped"]) == ("inconclusive", [made[2][:8]])


def test_an_editable_package_in_any_folder_comes_from_each_commit(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "own.pth").write_text(f"{project.path / 'lib'}\n{sysconfig.get_path('purelib')}\n")
    project.write("cases.py", CASE)
    made = []
    for version in (GOOD, BAD):
        project.write("lib/library.py", version)
        made.append(project.commit())
    words = "cases.py:scaled", "--commits", f"{made[0]}..HEAD", "--python", tmp_path / "env"
    assert project.json("bisect", *words)["first_bad"]["commit"] == made[1]


def test_commits_that_lack_the_start_are_not_blamed(project):
    commits(project, GOOD)
    project.git("checkout", "-qb", "release")
    (start,) = commits(project, BAD)
    project.git("checkout", "-q", "main")
    for number in range(3):
        project.commit(f"empty {number}")
    project.git("merge", "-q", "--no-edit", "release")
    (culprit,) = commits(project, BAD.replace("3.1", "3.2"))
    assert bisect(project, start)["first_bad"]["commit"] == culprit
