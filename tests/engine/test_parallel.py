"""--jobs, --shard and merge."""

import json

import pytest
from conftest import Project
from hypothesis import given, settings
from hypothesis import strategies as st

from reprodb.engine import shards
from reprodb.errors import ReprodbError

CASES = """
import os, time
import torch


def _case(name):
    if os.environ.get("MEET"):  # returns only if another worker is running too
        open(f"{os.getpid()}.pid", "w").close()
        while sum(file.endswith(".pid") for file in os.listdir()) < 2:
            time.sleep(0.05)
    if os.environ.get("DIE") == name:
        os._exit(3)
    return (torch.cos if os.environ.get("BUG") == name else torch.sin), torch.ones(3)
""" + "".join(f"\n\ndef {name}():\n    return _case({name!r})\n" for name in "abcde")


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    made = Project(tmp_path_factory.mktemp("suite"))
    made.write("cases.py", CASES)
    found = made.cases("record", "cases.py", "--jobs", 2, "--timeout", 60, env={"MEET": "1"})
    assert [case["action"] for case in found.values()] == ["created"] * 5
    for index in (1, 2):
        done = made.run("check", f"--shard={index}/2", "--json", code=2 - index, env={"BUG": "c"})
        made.write(f"{index}.json", done.stdout)
    return made


def test_jobs_keep_the_order_and_one_death_costs_one_case(suite):
    found = suite.cases("check", "--jobs", 2, code=2, env={"DIE": "b", "BUG": "d"})
    assert list(found) == list("abcde")
    verdicts = [case["verdict"] for case in found.values()]
    assert verdicts == ["identical", "error", "identical", "changed", "identical"]


def test_merged_shards_say_what_one_check_says(suite):
    whole = suite.json("check", code=1, env={"BUG": "c"})
    assert suite.json("merge", "2.json", "1.json", "1.json", code=1) == whole
    text = suite.run("merge", "1.json", "2.json", code=1).stdout
    assert "changed    c  math" in text and "5 cases: 4 identical, 1 changed" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_reads_as_powershell_saves_it(suite, encoding):
    text = (suite.path / "1.json").read_text().replace("\n", "\r\n")
    (suite.path / "saved.json").write_bytes(text.encode(encoding))
    assert suite.json("merge", "saved.json", "2.json", code=1)["counts"]["identical"] == 4


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"shard": {"index": 1, "count": 2, "suite": "other"}}, "different lists"),
        ({"shard": {"index": 3, "count": 2}}, "no shard 3/2"),
        ({"shard": None}, "not the report of a shard"),
        ({"error": "No torch."}, "did not run (No torch)"),
        ({"cases": [{"name": "a"}]}, "Cannot merge"),
        (None, "no report from shard 1/2"),
    ],
)
def test_a_missing_or_foreign_shard_never_passes(suite, edit, words):
    suite.write(
        "x.json", json.dumps(json.loads((suite.path / "1.json").read_text()) | (edit or {}))
    )
    assert words in suite.run("merge", "2.json", "x.json" if edit else "2.json", code=2).stderr


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "1/0", "1/257", "a/b", "", "-1/2"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(ReprodbError, match="counting from 1"):
        shards.parse(text)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.text(), unique=True), st.integers(1, 9))
def test_shards_cover_each_case_once_and_evenly(names, count):
    parts = [shards.Shard(index + 1, count) for index in range(count)]
    taken = [part.take(names[:: (-1) ** part.index]) for part in parts]
    assert sorted(name for each in taken for name in each) == sorted(names)
    assert max(map(len, taken)) - min(map(len, taken)) <= 1
    assert not shards.problem(parts) and (count == 1 or shards.problem(parts[1:]))


def test_shards_from_two_commits_do_not_merge(project):
    project.write("cases.py", CASES)
    project.run("record", "cases.py:a", "cases.py:b")
    for index in (1, 2):
        project.commit()
        project.write(f"{index}.json", project.run("check", f"--shard={index}/2", "--json").stdout)
    assert "one commit" in project.run("merge", "1.json", "2.json", code=2).stderr
