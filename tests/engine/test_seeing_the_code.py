"""A check that does not run the checkout's own code, or all of its cases, must not pass."""

import json
import shutil
import sys

import pytest
from conftest import BUG, MODEL, Project, with_path

CASES = "import layers\n\n\ndef net():\n    return layers.classifier()\n"


def with_package(project, folder, inner="."):
    project.write(f"{folder}/layers/__init__.py", "from layers.blocks import classifier\n")
    project.write(f"{folder}/layers/blocks.py", MODEL)
    project.write(f"{inner}/cases.py", CASES)
    project.write(f"{inner}/pyproject.toml", '[tool.reprodb]\ntargets = ["cases.py"]\n')
    return with_path(project.path / folder)


@pytest.mark.parametrize(
    ("folder", "inner", "second"),
    [("python/lib", ".", "../second"), ("libs", "app", "../second"), ("src", ".", ".trees/second")],
)
def test_a_worktree_whose_package_comes_from_the_first_is_an_error(project, folder, inner, second):
    first = with_package(project, folder, inner)
    project.run("record", env=first, cwd=inner)
    project.commit()
    project.git("worktree", "add", "-q", "-b", "other", second)
    there = f"{second}/{inner}"
    assert project.cases("check", env=first, cwd=there)["net"]["verdict"] == "identical"

    project.edit(f"{second}/{folder}/layers/blocks.py", *BUG)
    message = project.cases("check", env=first, cwd=there, code=2)["net"]["message"]
    assert f"layers is imported from {project.path / folder}" in message and "blocks.py" in message
    own = with_path(project.path / second / folder)
    assert project.cases("check", env=own, cwd=there, code=1)["net"]["cause"] == "math"


def test_an_installed_copy_of_a_package_in_any_folder_is_an_error(project, tmp_path):
    with_package(project, "python")
    site = tmp_path / "site"
    shutil.copytree(project.path / "python", site)
    (site / "layers-1.dist-info").mkdir()
    origin = {"url": project.path.as_uri(), "dir_info": {}}
    (site / "layers-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    project.run("record", env=with_path(site))
    project.edit("python/layers/blocks.py", *BUG)
    done = project.run("check", env=with_path(site), code=2)
    assert "installed copy" in done.stdout


def test_another_package_of_the_same_name_is_no_twin(project, tmp_path):
    other = Project(tmp_path / "other")
    path = with_package(other, "src")
    project.write("cases.py", CASES)
    project.write("src/layers/__init__.py", "# another project's")
    assert project.cases("record", "cases.py", env=path)["net"]["action"] == "created"


LEAKY = """
import settings
import torch


def a_sets_it():
    settings.scale = 2.0
    return (lambda x: x * settings.scale), torch.ones(3)


def b_reads_it():
    return (lambda x: x * settings.scale), torch.ones(3)
"""


@pytest.mark.parametrize("sibling", ["shared", "../outside"])
def test_state_left_in_a_sibling_package_hides_no_change(project, sibling):
    project.write(f"{sibling}/settings/__init__.py", "scale = 2.0\n")
    project.write("app/cases.py", LEAKY)
    where = {"env": with_path(project.path / sibling), "cwd": "app"}
    project.run("record", "cases.py", **where)
    project.edit(f"{sibling}/settings/__init__.py", "2.0", "2.25")
    cases = project.cases("check", code=1, **where)
    assert [case["verdict"] for case in cases.values()] == ["identical", "changed"]


def test_init_after_record_sets_the_targets(project):
    project.write("checks/models.py", MODEL)
    project.write("test_more.py", MODEL.replace("classifier", "other") + "def test_it(): ...\n")
    project.run("record", "checks/models.py", "test_more.py:other")
    project.run("init")
    assert not (project.path / "cases.py").exists()
    assert set(project.cases("check")) == {"classifier", "other"}
    project.write("checks/models.py", MODEL + MODEL.replace("classifier", "unrecorded"))
    assert "has no golden" in project.cases("check", code=2)["unrecorded"]["message"]

    project.write("pyproject.toml", "[tool.reprodb]\ntimeout = 60\n")
    assert '["checks/models.py", "test_more.py:other"]' in project.json("init")["warnings"][0]


@pytest.mark.parametrize("table", ["tools.reprodb", "reprodb", "tool.repordb", "tool.repro-db"])
def test_a_misspelt_table_is_an_error(project, table):
    project.write("pyproject.toml", f'[{table}]\ntargets = ["cases.py"]\n')
    assert "Rename it to [tool.reprodb]" in project.run("check", code=2).stderr


def test_a_similar_table_beside_ours_is_another_tools(project):
    project.write("pyproject.toml", "[tool.reprodb]\n[tool.repro]\ntimeout = 3\n")
    assert "no targets" in project.run("check", code=2).stderr


def test_other_tables_that_name_reprodb_are_no_misspelling(project):
    project.write(
        "pyproject.toml",
        '[tools]\nreprodb = {version = "1"}\n[dependency-groups]\nreprodb = ["reprodb"]\n',
    )
    assert "no targets" in project.run("check", code=2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("link", ["cases.py", "models"])
def test_a_target_that_is_a_link_is_stored_as_typed(project, tmp_path, link):
    private = tmp_path / "private-home"
    private.mkdir()
    (private / "cases.py").write_text(MODEL)
    (project.path / link).symlink_to(private / link if link == "cases.py" else private)
    target = "cases.py" if link == "cases.py" else "models/cases.py"
    (tmp_path / "shortcut").symlink_to(project.path)
    recorded = project.cases("record", tmp_path / "shortcut" / target)["classifier"]
    assert recorded["target"] == f"{target}:classifier"
    assert not any(b"private-home" in content for content in project.files().values())
    project.run("check")
