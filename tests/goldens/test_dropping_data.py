"""`prune --drop-data` frees what accepts leave behind, and `breaks` answers as before."""

import json
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from made_up import run
from test_merges import accept, days_ago, merge, store

import reprodb
from reprodb import config
from reprodb.cli import prune as prune_command
from reprodb.goldens import finding, forget, verify
from reprodb.history import query
from reprodb.history.database import Database
from reprodb.history.releases import span
from reprodb.store.dropped import Dropped


def made(version, **facts):
    """Each version is beyond tolerance of the one before, and within it of the one before that."""
    record = run(version, code=f"v{version}", far=version % 2 == 1, **facts)
    record.arrays["draws/"] = np.full(1, float(version))
    return record


def prune(*words, code=0):
    done = CliRunner().invoke(prune_command.command, ["--keep=1", "--json", *words])
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)["cases"][0]


def breaks(**options):
    """From the files alone, as in a fresh clone."""
    shutil.rmtree(store().path / ".cache", ignore_errors=True)
    with Database(config.load()) as database:
        return query.breaks(database, **options)


def data():
    return [path for path in store().path.glob("*/data/*.h5") if path.stat().st_size]


def problems():
    return verify.verify(config.load()).problems


@pytest.fixture
def accepted(project):
    for version in range(5):
        accept(made(version))
    return breaks()


def test_only_the_flag_frees_the_data_of_accepts(accepted, project):
    assert len(accepted["breaks"]) == 4 and accepted["breaks"][-1]["reverts"]
    assert not prune()["bytes"]
    planned = prune("--drop-data", "--dry-run")
    assert len(data()) == 5 and not list(store().path.glob("*/dropped-*"))
    assert prune("--drop-data") == planned and len(planned["dropped"]) == 4
    assert len(data()) == 1 and not problems()
    assert breaks() == accepted
    for words in ((), ("--drop-data",)):
        assert prune(*words) == {**planned, "bytes": 0, "dropped": []}
    assert breaks() == accepted and len(list(store().path.glob("*/dropped-*"))) == 1
    refused = project.run("diff", planned["dropped"][0], "net", code=2)
    assert "--drop-data` removed" in " ".join(refused.stderr.split())
    project.run("show", planned["dropped"][0])


def test_going_back_to_an_old_version_keeps_its_breaks(accepted):
    prune("--drop-data")
    accept(made(1))
    assert [found["verdict"] for found in breaks()["breaks"]].count("changed") >= 4
    assert "error" not in [found["verdict"] for found in breaks()["breaks"][:-1]]


def test_the_api_does_not_call_dropped_values_whole(accepted):
    before = [r.results["output"].whole for r in reprodb.Database().records("net")]
    prune("--drop-data")
    after = [r.results["output"].whole for r in reprodb.Database().records("net")]
    assert (before, sorted(after)) == ([True] * 5, [False] * 4 + [True])
    assert reprodb.Database().baseline("net").results["output"].whole


def test_later_accepts_and_runs_join_the_history(accepted):
    prune("--drop-data")
    accept(made(5))
    store().save(run(9, code="v0", torch="2.6.0"))
    before = breaks()
    assert not before["problems"] and before["breaks"][1:5] == accepted["breaks"]
    assert before["breaks"][0]["verdict"] == "error"  # which only the dropped arrays could tell
    assert before["breaks"][5]["verdict"] == "changed"
    assert len(prune("--drop-data")["dropped"]) == 1
    assert breaks() == before and not problems()


@pytest.mark.parametrize("seed", range(4))
def test_every_range_of_releases_keeps_its_answers(project, seed):
    choose, releases = random.Random(seed).choice, ["2.5.1", "2.6.0", "2.7.1"]
    for _ in range(14):
        release, threads, version = choose(releases), choose([1, 2]), choose(range(3))
        record = made(version, torch=release, threads=threads)
        other = run(version + threads + 9 * releases.index(release), far=version % 2 == 1)
        record.tensors = other.tensors
        record.arrays.update(other.arrays)
        store().save(record)
    spans = [None, *map(span, ["2.5..2.6", "2.6..", "2.6"])]
    prune("--keep=0")
    before = [breaks(span=each) for each in spans]
    assert prune("--keep=0", "--drop-data")["dropped"] and not data()
    assert [breaks(span=each) for each in spans] == before


def test_committed_data_goes_after_its_grace_period(accepted, project):
    with days_ago(100):
        project.commit()
        first = prune("--drop-data")
        assert (first["bytes"], len(data())) == (0, 5) and first["held"]
        store().save(run(9, code="v0", torch="2.6.0"))
        project.commit()
    before = breaks()
    assert prune()["bytes"] == first["held"] and len(data()) == 2
    assert breaks() == before and not problems()


def test_it_merges_with_a_branch_that_goes_back_to_dropped_results(accepted, project):
    merge(project, lambda: prune("--drop-data"), lambda: accept(made(1)))
    prune()
    assert store().load(finding.find_record(config.load(), "net")).arrays


def test_a_rename_keeps_the_answers(accepted):
    prune("--drop-data")
    forget.forget(config.load(), "net", "tagger")
    old, new = (
        [(b["verdict"], b["tensors"], b["reverts"]) for b in answer["breaks"]]
        for answer in (accepted, breaks())
    )
    assert new == old and not problems() and len(data()) == 1


def test_a_damaged_note_is_named_stops_pruning_and_is_repaired(accepted, project):
    prune("--drop-data")
    project.commit()
    (note,) = store().path.glob("net/dropped-*.json")
    note.write_bytes(note.read_bytes().replace(b"changed", b"rounding"))
    for found in (problems(), breaks()["problems"]):
        assert len(found) == 1 and f"{note} is damaged" in found[0]
    assert not prune("--keep=0", code=2)["bytes"]
    assert verify.repair(config.load()).repaired == [note]
    assert breaks() == accepted


def test_a_golden_without_data_that_comes_back_into_use_is_damage(accepted):
    prune("--drop-data")
    newest = finding.find_record(config.load(), "net")
    next(store().path.glob(f"net/golden-{newest.id}-*")).unlink()
    with pytest.raises(Dropped):
        store().check_data(finding.find_record(config.load(), "net"))
    assert len(problems()) == 1
