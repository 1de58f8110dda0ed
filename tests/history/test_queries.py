"""`breaks`, `show` and `prune` on stored histories, and the index under them."""

import csv
import dataclasses
import io
import random
import sqlite3
import subprocess
import sys

import pytest
from made_up import golden, run

from reprodb import config, git
from reprodb.engine import lineage
from reprodb.goldens import prune as pruning
from reprodb.goldens.removing import Committed
from reprodb.history import query
from reprodb.history.database import Database
from reprodb.store import manifest
from reprodb.store.folder import Store


def save(project, *records):
    return [Store(project.path / "golden").save(record) for record in records]


def ask(**options):
    with Database(config.load()) as database:
        return query.breaks(database, **options)


def prune(keep=0):
    with Database(config.load()) as database:
        for folder in database.folders():
            plan = pruning.plan(database, folder, keep, 0, Committed(database.store.path))
            pruning.carry_out(database.store, plan)


@pytest.fixture
def history(project):
    save(
        project,
        golden(0, cudnn="8.9"),
        run(1, cudnn="8.9", threads=2),
        run(0, cudnn="8.9", torch="2.6.0"),
        run(2, cudnn="9.1", torch="2.7.1", far=True),
    )
    return project


def test_breaks_says_what_moved_and_what_was_safe(history):
    printed = history.run("breaks").stdout
    assert "torch 2.6.0 -> 2.7.1 changed grad.weight beyond tolerance" in printed
    assert "threads 1 -> 2 changed bits only" in printed
    assert "torch 2.5.1 -> 2.6.0" in printed.split("safe:")[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [("torch", "changed"), ("threads", "rounding")]),
        (["--by", "cuDNN"], [("torch", "changed")]),
        (["--by", "gpu"], []),
        (["--tensor", "grad.*"], [("torch", "changed")]),
        (["--tensor", "output"], [("torch", "rounding"), ("threads", "rounding")]),
        (["N*", "--torch", "..2.6"], [("threads", "rounding")]),
    ],
)
def test_filters(history, options, expected):
    found = history.json("breaks", *options)["breaks"]
    assert [(*item["changes"], item["verdict"]) for item in found] == expected


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["nett"], "Did you mean 'net'"),
        (["--by", "thread"], "Did you mean 'threads'"),
        (["--tensor", "outptu"], "Did you mean 'output'"),
        (["--torch", "3.0.."], "Widen --torch"),
        (["--golden", "nowhere"], "no records"),
    ],
)
def test_a_mistyped_question_is_not_answered_with_no_breaks(history, options, advice):
    assert advice in history.json("breaks", *options, code=2)["error"]


def test_users_text_stays_text(project):
    name = '=cmd("x"),\'; DROP TABLE items; \x1b[31m'
    save(project, run(0, case=name), run(1, case=name, threads=2))
    (row,) = csv.DictReader(io.StringIO(project.run("breaks", "--csv").stdout))
    assert row["case"].startswith('\'=cmd("x"),') and "\x1b" not in row["case"]
    assert (row["changes"], row["certain"]) == ("threads 1 -> 2", "true")
    assert project.json("breaks", name)["breaks"][0]["case"] == name


def test_a_nondeterministic_case_still_shows_a_move_beyond_tolerance(project):
    save(project, run(0, repeats=False), run(1, torch="2.6.0", far=True))
    document = ask()
    assert not document["breaks"]
    assert document["nondeterministic"][0]["beyond_tolerance"][0]["verdict"] == "changed"


def test_queries_import_no_torch_and_leave_git_clean(history):
    history.commit()
    code = (
        "import sys; from reprodb.cli import main\n"
        "for words in ['breaks'], ['show', 'net'], ['prune'], ['report', '-o', '../r.html']:\n"
        "    try: main(words)\n"
        "    except SystemExit as end: assert not end.code\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert not history.git("status", "--porcelain")


def test_the_index_reads_only_what_is_new(history, monkeypatch):
    before, read, parse = ask(), [], manifest.parse
    monkeypatch.setattr(
        manifest, "parse", lambda path, raw, **how: read.append(path) or parse(path, raw, **how)
    )
    assert ask() == before and not read
    save(history, run(0, cudnn="8.9", cpu_capability="AVX512"))
    assert len(ask()["safe"]) == len(before["safe"]) + 1
    (added,) = read
    added.unlink()
    assert ask() == before


def test_new_tolerances_change_a_cached_verdict(history):
    assert ask()["breaks"][0]["verdict"] == "changed"
    history.write("pyproject.toml", "[tool.reprodb]\nrtol = 2\n")
    assert ask()["breaks"][0]["verdict"] == "rounding"


def test_a_damaged_index_never_changes_the_answer(history):
    expected, rng = ask(), random.Random(0)
    (path,) = history.path.glob("golden/.cache/*.sqlite")
    whole = path.read_bytes()
    damages = [b"", b"not a database" * 99, whole[:5000], whole.replace(b"2.6.0", b"2.6.9")]
    for _ in range(40):
        flipped = bytearray(whole)
        for at in rng.sample(range(len(whole)), 20):
            flipped[at] ^= 0xFF
        damages.append(flipped)
    for damaged in damages:
        path.write_bytes(damaged)
        assert ask() == expected
    path.unlink()
    other = sqlite3.connect(path)
    other.execute("CREATE TABLE items (unrelated)")
    other.close()
    assert ask() == expected


def test_a_folder_where_no_index_can_be_written_is_still_read(history):
    history.write("golden/.cache", "a file in the way")
    assert len(ask()["breaks"]) == 2


@pytest.mark.parametrize("pattern", ["runs/*.json", "data/*.h5"])
def test_damaged_records_are_named_and_stop_pruning(history, pattern):
    for path in history.path.glob(f"golden/net/{pattern}"):
        path.write_bytes(path.read_bytes()[:99])
    assert "is damaged" in history.json("breaks", code=2)["problems"][0]
    before = set(history.files())
    assert "left as it was" in history.run("prune", "--keep", "0", code=2).stderr
    assert set(history.files()) == before


def test_show_gives_the_timeline(history):
    save(history, run(1, cudnn="8.9", code="b"))
    rows = history.json("show", "net")["records"]
    assert [(row["class"], row["new_bits"]) for row in rows[:2]] == [("A", False), ("B", True)]
    assert rows[-1]["previous"] == rows[0]["id"] and list(rows[-1]["changes"]) == ["code"]
    assert "B *" in history.run("show", "net").stdout


def test_show_marks_goldens_that_were_replaced(project):
    (old,) = save(project, golden())
    links = {"supersedes": [old.id], "past_baselines": [old.id]}
    save(project, dataclasses.replace(golden(far=True, code="b"), **links), run())
    assert [row["replaced"] for row in project.json("show", "net")["records"]] == [
        True,
        False,
        False,
    ]
    assert project.run("show", "net").stdout.count("baseline, replaced") == 1


def test_prune_drops_only_what_no_answer_needs(history):
    dull = save(history, *(run(0, cudnn="8.9", torch="2.6.0", code=code) for code in "bcdef"))
    save(history, run(7, case="noisy"), run(8, case="noisy"), run(9, case="noisy"))
    before, files = ask(), set(history.files())
    assert not history.json("prune", "--keep=0", "--older-than=36500")["cases"][0]["removed"]
    planned = history.json("prune", "--keep", "1", "--dry-run")["cases"]
    assert set(history.files()) == files
    assert history.json("prune", "--keep", "1")["cases"] == planned
    assert planned[0]["removed"] == [record.id for record in dull[:-1]]
    assert ask()["breaks"] == before["breaks"] and ask()["nondeterministic"]
    assert len(list(history.path.glob("golden/noisy/data/*"))) == 2
    history.run("verify")


def test_prune_keeps_a_baseline_that_a_follower_superseded(project):
    (baseline,) = save(project, golden())
    ids = [baseline.id]
    for code in "bcd":
        links = {"role": "follower", "baseline": baseline.id, "supersedes": list(ids)}
        ids.append(save(project, dataclasses.replace(golden(code=code), **links))[0].id)
    prune()
    known = lineage.read(config.load(), "net")
    assert {record.id for record in known.records} == {ids[0], ids[-1]}
    assert [record.id for record in known.goldens] == ids[-1:] and not known.damaged


@pytest.mark.parametrize("seed", range(12))
def test_pruning_a_sparse_history_leaves_its_breaks_as_they_were(project, seed):
    rng = random.Random(seed)
    for code in "abcdefgh":
        for torch in rng.sample(["2.5.1", "2.6.0", "2.7.1", "2.8.0"], 3):
            threads = rng.choice([1, 1, 2])
            bits = (torch > "2.6.0") + 2 * (code > "e") + 4 * threads
            save(project, run(bits, code=code, torch=torch, threads=threads))

    def claims():
        return sorted(repr((item["changes"], item["certain"])) for item in ask()["breaks"])

    before, records = claims(), ask()["cases"][0]["records"]
    prune()
    removed = records - ask()["cases"][0]["records"]
    assert claims() == before and removed > 0


def test_a_real_change_across_commits_is_not_certainly_the_environments(project):
    edited = [run(far=True, threads=threads) for threads in (2, 1)]
    for record in edited:
        record.provenance.commit = "c" * 40  # of a file that no record hashes
    save(project, golden(), edited[0])
    (step,) = ask()["breaks"]
    assert not step["certain"] and step["next_run"]["text"].startswith("Run commit cccccccc")
    save(project, edited[1])
    (noise,) = ask()["nondeterministic"]
    assert ["commit"] in [list(moved["changes"]) for moved in noise["beyond_tolerance"]]


def test_an_uncommitted_edit_to_a_data_file_is_not_blamed_on_the_environment(project):
    project.write("a folder/scale.txt", "1.0")
    project.write(
        "cases.py",
        """
        import pathlib, torch

        def scaled():
            scale = pathlib.Path("a folder/scale.txt")
            return (lambda x: x * float(scale.read_text())), torch.arange(9.0)
        """,
    )
    project.commit()
    for threads, scale in ((1, "2.0"), (2, "3.0")):
        project.write("a folder/scale.txt", scale)
        project.run("check", "cases.py", "--save", f"--set=threads={threads}", code=2)
    (step,) = ask()["breaks"]
    assert step["verdict"] == "changed" and not step["certain"]
    assert "uncommitted edits differ" in step["doubt"]


def test_edits_are_told_apart_by_content_alone(project):
    def edits():
        return git.head(project.path / "inner", project.path / "inner/golden").edits

    for name in ("a.txt", "inner/golden/b.json"):
        project.write(name, "0")
    project.commit()
    project.write("inner/golden/b.json", "1")
    assert edits() == ""
    project.write("a.txt", "1")
    first = edits()
    project.git("add", "a.txt")
    assert edits() == first
    project.write("a.txt", "2")
    second = edits()
    project.git("mv", "a.txt", "c.txt")
    assert len({"", first, second, edits()}) == 4


def test_a_data_file_that_only_later_runs_read_is_no_change_of_code(project):
    cached = run(1, threads=2)
    cached.sources["downloaded.npy"] = "0" * 16
    save(project, golden(), cached)
    assert [(b["changes"], b["certain"]) for b in ask()["breaks"]] == [({"threads": [1, 2]}, True)]


def test_a_run_at_another_commit_is_asked_for_by_target(project):
    later = run(far=True, threads=2, case="net@bfloat16")
    later.provenance.commit, later.target = "c" * 40, "cases.py:net"
    save(project, golden(case="net@bfloat16"), later)
    command = ask()["breaks"][0]["next_run"]["command"]
    assert command == "reprodb check cases.py:net --save --dtype=bfloat16 --set=threads=1"
