"""`bisect` over real releases and real commits."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from conftest import torch_release, with_path
from made_up import golden

from reprodb.diagnose.bisect import installation
from reprodb.errors import ReprodbError
from reprodb.store.folder import Store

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
    return project.json(*words, env=with_path(project.path / "src", sys.path[0]), **how)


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
        (["--torch", "2.5.1"], "Give a range"),
        (["--torch", "2.5..2.6", "--with=--index-url=x"], "takes a package"),
        (["--commits", "HEAD"], "v1.2..HEAD"),
        (["--commits=--output=x..HEAD"], "no commit"),
        (["--commits", "HEAD..HEAD~1"], "does not come before"),
    ],
)
def test_bad_usage(project, options, advice):
    commits(project, GOOD, GOOD)
    assert advice in project.json("bisect", "cases.py:scaled", *options, code=2)["error"]


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Makes pip and uv see only these releases of torch: empty stand-ins, by name only."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    (folder / "uv.toml").write_text(f"no-index = true\nfind-links = [{str(folder)!r}]\n")
    monkeypatch.setenv("TORCH_ENVS", str(tmp_path / "envs"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))

    def fill(*releases):
        for name, version in (("numpy", "2.0"), *(("torch", release) for release in releases)):
            with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                info = f"{name}-{version}.dist-info"
                wheel.writestr(f"{name}.py", f"__version__ = {version!r}")
                wheel.writestr(
                    f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                )
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
                wheel.writestr(f"{info}/RECORD", "")

    return fill


def unasked(project, span, *options):
    """What `bisect` says before it would download anything."""
    return project.run("bisect", "reprodb.atlas:gelu", "--torch", span, *options, code=2).stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_installer_is_asked_for_releases_and_a_cut_is_told(project, index, tmp_path, installer):
    if installer == "uv" and not shutil.which("uv"):
        pytest.skip("needs uv")
    index("2.13.0+cpu", "2.14.1", "2.14.2", "2.16.0", "2.17.0rc1")
    said = unasked(project, "2.12..2.17", "--installer", installer)
    assert "download torch 2.13.0, 2.14.2, 2.16.0:" in said and "--yes" in said
    assert f"is cut to 2.13.0..2.16.0: {installer} offers no" in said and "lacks 2.15" in said
    assert not (tmp_path / "envs").exists()


def test_an_installer_that_cannot_be_asked_leaves_the_known_and_the_built(project, index, tmp_path):
    for release in ("2.13.0", "2.15.0"):
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", tmp_path / f"envs/{release}-wheel"]
        )
        (tmp_path / f"envs/{release}-wheel/.ready").touch()
    words = "bisect", "reprodb.atlas:gelu", "--torch", "2.13,2.15..2.16", "--installer", "pip"
    found = project.json(*words, code=2)
    assert [step["label"] for step in found["steps"]] == ["torch 2.13.0", "torch 2.15.0"]
    failed, cut = found["warnings"]
    assert "Could not ask pip" in failed and "2.15..2.16 is cut to 2.15.0" in cut


MICROMAMBA = """#!/bin/sh
case "$*" in *=cuda*) newest=2.15.0 ;; *) newest=2.16.0 ;; esac
echo '{"result": {"pkgs": [{"version": "'$newest'"}, {"version": "2.13.0"}]}}'
"""


@pytest.mark.parametrize(
    ("options", "gpu", "recorded_on", "cuda"),
    [
        (["--device", "cuda:1"], False, None, True),
        (["--device", "cpu"], True, "cuda", False),
        ([], True, "cuda", True),
        ([], True, None, True),
        ([], True, "cpu", False),
        ([], False, "cuda", False),
    ],
)
def test_micromamba_takes_cuda_builds_for_a_gpu_case(
    project, index, tmp_path, monkeypatch, options, gpu, recorded_on, cuda
):
    for program in ("micromamba", *["nvidia-smi"] * gpu):
        (tmp_path / program).write_text(MICROMAMBA)
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if recorded_on:
        Store(project.path / "golden").save(golden(case="gelu", device=recorded_on))
    said = unasked(project, "2.13..", *options)
    assert f"download torch 2.13.0, {'2.15.0' if cuda else '2.16.0'}:" in said
    assert ("=cuda*" in said) == ("envs/2.15.0-cuda" in said) == cuda


def test_pip_builds_an_environment_once_and_a_failure_leaves_none(index, monkeypatch):
    index("2.5.1")
    said, recipe = [], installation.Recipe("pip", "2.5.1")
    python = recipe.build(said.append)
    code = "import torch; print(torch.__version__)"
    assert subprocess.check_output([python, "-c", code], text=True) == "2.5.1\n"
    assert recipe.build(said.append) == python and len(said) == 1

    monkeypatch.setenv("PATH", "")
    missing = installation.Recipe("uv", "2.6.0")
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
