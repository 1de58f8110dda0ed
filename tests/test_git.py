"""The commit that a record is tagged with, in the checkouts that CI makes."""

import subprocess

import pytest
from conftest import BUG, MODEL, give_away

from reprodb import git


def head(root):
    return git.head(root, root / "golden")


@pytest.mark.parametrize("whole", [False, True], ids=["top folder", "every file"])
@pytest.mark.parametrize("folder", [".", "sub"])
def test_a_checkout_that_git_refuses_keeps_its_commit_and_edits(project, folder, whole):
    project.write("sub/golden/a.json", "1")
    project.write("model.py", "1")
    commit = project.commit()
    project.write("model.py", "2")
    project.write("sub/golden/a.json", "2")
    before = head(project.path / folder)
    give_away(project.path, whole)
    assert head(project.path / folder) == before and before.commit == commit and before.edits
    assert subprocess.run(["git", "status"], capture_output=True).returncode  # as it was


def test_someone_elses_repository_around_the_project_stays_refused(project):
    project.commit()
    give_away(project.path)
    (project.path / "mine").mkdir()
    assert head(project.path / "mine").commit is None


def test_commits_of_a_refused_checkout_can_be_searched(project):
    project.write("cases.py", MODEL)
    good = project.commit()
    project.edit("cases.py", *BUG)
    bad = project.commit()
    give_away(project.path)
    found = project.json("bisect", "cases.py:classifier", "--commits", f"{good}..HEAD")
    assert found["first_bad"]["commit"] == bad
    assert {path.lstat().st_uid for path in project.path.glob(".git/**/*")} == {1}
