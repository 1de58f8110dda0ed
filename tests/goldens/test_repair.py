"""Data files that records share: pruning beside a save, and `verify --repair` after a merge."""

import os

import pytest
from made_up import golden, run

from reprodb.errors import StoreError
from reprodb.goldens import prune
from reprodb.store.folder import Store


@pytest.fixture
def store(project):
    return Store(project.path / "golden")


def plan_to_drop(store, record):
    seen = {found.id for found in store.records("net")}
    file = next(store.path.glob(f"net/runs/run-{record.id}-*"))
    return prune.Pruning(
        "net", 0, [record.id], [file], [store.data_path("net", record.data)], 0, seen
    )


def test_a_run_saved_just_before_its_data_is_pruned_keeps_it(project, store, monkeypatch):
    store.save(golden())
    plan, replace = plan_to_drop(store, store.save(run(5))), os.replace

    def save_first(source, target):
        monkeypatch.setattr(os, "replace", replace)
        store.save(run(5))
        replace(source, target)

    monkeypatch.setattr(os, "replace", save_first)
    prune.carry_out(store, plan)
    assert project.json("verify") == {"records": 2, "problems": [], "repaired": []}
    assert not list(store.path.rglob("*.tmp"))


def test_data_stays_when_the_last_look_for_its_users_fails(store, monkeypatch):
    plan, replace = plan_to_drop(store, store.save(run(5))), os.replace

    def tear_first(source, target):
        (store.folder("net") / f"golden-{'0' * 12}-{'0' * 8}.json").write_text("{")
        replace(source, target)

    monkeypatch.setattr(os, "replace", tear_first)
    with pytest.raises(StoreError, match="is damaged"):
        prune.carry_out(store, plan)
    assert plan.data[0].exists()


def test_repair_restores_data_that_a_merged_branch_pruned(project, store):
    store.save(golden())
    old = store.save(run(5))
    project.commit()
    project.git("checkout", "-qb", "feature")
    store.save(run(5))
    project.commit()
    project.git("checkout", "-q", "main")
    prune.carry_out(store, plan_to_drop(store, old))
    project.commit()
    project.git("merge", "-q", "--no-edit", "feature")
    assert "verify --repair" in project.run("verify", code=2).stdout
    data = store.data_path("net", old.data).relative_to(store.path).as_posix()
    assert project.json("verify", "--repair") == {"records": 2, "problems": [], "repaired": [data]}


@pytest.mark.parametrize("folder", ["golden", "in [odd]/go*ld é"])
def test_repair_passes_over_damage_that_was_committed(project, folder):
    store = Store(project.path / folder)
    baseline, follower = store.save(golden()), golden(1, threads=2)
    follower.role, follower.baseline = "follower", baseline.id
    store.save(follower), store.save(run(2))
    project.commit()
    sound = project.files()
    next(store.path.glob(f"net/golden-{baseline.id}-*")).unlink()
    for path in (*store.path.glob("net/runs/*"), *store.path.glob("net/data/*")):
        path.write_bytes(path.read_bytes()[:-9])
    project.commit()
    assert project.run("verify", "--repair", "--golden", folder).stdout.count("Restored") == 5
    assert project.files() == sound


def test_repair_says_when_git_has_no_copy(project, store):
    record = store.save(golden())
    store.data_path("net", record.data).write_bytes(b"torn")
    for _ in ("with no commit", "with only the damage"):
        assert "no sound copy" in project.run("verify", "--repair", code=2).stdout
        assert store.data_path("net", record.data).read_bytes() == b"torn"
        project.commit()


def test_list_fails_on_a_damaged_golden(project, store):
    store.save(golden())
    (path,) = store.path.glob("net/golden-*")
    path.write_text(path.read_text().replace("float32", "float16"))
    assert "is damaged" in project.cases("list", code=2)["net"]["problems"][0]


def test_repair_takes_a_copy_that_is_only_staged(project, store):
    record = store.save(golden())
    project.git("add", "-A")
    store.data_path("net", record.data).unlink()
    assert len(project.json("verify", "--repair")["repaired"]) == 1
