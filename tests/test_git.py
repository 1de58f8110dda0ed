"""The commit that a record is tagged with, in the checkouts that CI makes."""

import subprocess

import pytest
from conftest import BUG, MODEL, give_away

from reprodb import git
from reprodb.store.folder import Store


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


def trial_merge(project, changed_on_base, message="Merge {pushed} into {base}"):
    """Check out a pull request as GitHub merges it, and return the commit that was pushed."""
    project.git("checkout", "-q", "main")
    project.write(changed_on_base, project.git("rev-parse", "HEAD"))
    base, pushed = project.commit(), project.git("rev-parse", "feature")
    project.git("checkout", "-q", "--detach")
    project.git("merge", "-q", "--no-ff", "-m", message.format(pushed=pushed, base=base), pushed)
    return pushed


@pytest.fixture
def proposed(project):
    project.commit()
    project.git("checkout", "-qb", "feature")
    project.write("cases.py", MODEL)
    project.commit()
    return project


def test_a_trial_merge_counts_as_the_pushed_commit_edited_by_its_base(proposed):
    pushed = trial_merge(proposed, "golden/other.json")
    assert (head(proposed.path).commit, head(proposed.path).edits) == (pushed, "")
    edits = set()
    for _ in range(2):
        trial_merge(proposed, "config.yaml")
        assert head(proposed.path).commit == pushed
        edits.add(head(proposed.path).edits)
    assert len(edits) == 2 and all(edits)
    proposed.run("record", "cases.py")
    (golden,) = Store(proposed.path / "golden").records("classifier")
    assert (golden.provenance.commit, golden.provenance.dirty) == (pushed, True)


@pytest.mark.parametrize(("depth", "edited"), [(1, True), (2, False)])
def test_a_clone_without_the_pushed_commit_cannot_vouch_for_it(proposed, tmp_path, depth, edited):
    pushed = trial_merge(proposed, "golden/other.json")
    proposed.git("clone", "-q", f"--depth={depth}", proposed.path.as_uri(), tmp_path / "clone")
    found = head(tmp_path / "clone")
    assert (found.commit, bool(found.edits)) == (pushed, edited)


def test_a_merge_that_stays_keeps_its_own_commit(proposed):
    trial_merge(proposed, "config.yaml", "Merge pull request #7 from someone/feature")
    found = head(proposed.path)
    assert (found.commit, found.edits) == (proposed.git("rev-parse", "HEAD"), "")
