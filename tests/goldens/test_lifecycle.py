"""The life of a golden: baselines, other environments, merges, renames."""

import dataclasses
import json

import pytest
import torch

import reprodb
from reprodb import api, config, environments
from reprodb.engine import lineage
from reprodb.goldens import finding, forget, verify
from reprodb.goldens.record import record_case
from reprodb.worker.process import environment

X = torch.linspace(0.1, 2, 400)


@pytest.fixture
def do(project):
    """Record or check `sin` times a factor, in an environment told apart by one switch."""

    def run(action, factor=1.0, place="a", **options):
        def case():
            torch.backends.cudnn.benchmark = "b" in place
            torch.backends.cudnn.deterministic = "c" in place
            return lambda x: x.sin() * factor, X

        return getattr(reprodb, action)(case, name="case", **options).to_json()

    return run


def standing():
    return lineage.read(config.load(), "case")


def test_recording_twice_changes_nothing_and_checking_writes_nothing(do, project):
    assert do("record")["action"] == "created"
    files = project.files()
    project.commit()
    assert do("record")["action"] == do("record", accept=True)["action"] == "unchanged"
    assert do("check", 2.0)["verdict"] == "changed"
    assert project.files() == files


def test_a_change_needs_accepting_in_any_environment(do, project):
    do("record")
    files = project.files()
    for place in "ab":
        refused = do("record", 2.0, place)
        assert (refused["action"], refused["passed"]) == ("refused", False)
    assert project.files() == files
    assert do("record", 2.0, accept=True)["action"] == "accepted"
    assert do("check", 2.0)["verdict"] == "identical" and do("check")["verdict"] == "changed"


def test_many_small_steps_cannot_slip_a_change_in(do):
    do("record")
    actions = [do("record", 1 + step * 3e-7)["action"] for step in range(1, 6)]
    assert (actions[0], actions[-1]) == ("updated", "refused")


def test_going_back_to_an_earlier_result_revives_nothing_else(do):
    for factor in (1.0, 2.0, 1.0):
        do("record", factor, accept=True)
    assert len(standing().goldens) == 1 and do("check")["verdict"] == "identical"


def test_check_uses_the_exact_golden_else_the_nearest_and_says_why(do):
    first, second = do("record")["saved"], do("record", 1 + 2e-7, "b")["saved"]
    exact = do("check", 1.0, "b")
    assert (exact["golden"]["id"], exact["golden"]["why"]) == (second, "same environment")
    assert exact["verdict"] == "rounding"  # the other golden would have given "identical"
    near = do("check", 1 + 2e-7, "c")
    assert near["golden"]["id"] == first and "nearest" in near["golden"]["why"]
    assert near["environment_changes"] == {"cudnn_deterministic": [False, True]}


def test_nearness_is_by_device_then_release_then_hardware():
    here = {"device": "cuda", "torch": "2.10.0", "gpu": "A"}
    ranked = [
        {"device": "cuda", "torch": "2.10.0", "gpu": "A", "driver": "1", "threads": 9},
        {"device": "cuda", "torch": "2.10.0", "gpu": "B"},
        {"device": "cuda", "torch": "2.9.1", "gpu": "B"},
        {"device": "cuda", "torch": "2.1.0", "gpu": "A"},
        {"device": "cpu", "torch": "2.10.0"},
    ]
    assert (
        sorted(ranked[2:] + ranked[:2], key=lambda other: environments.distance(here, other))
        == ranked
    )


def test_accepting_retires_only_the_goldens_that_disagree(do):
    do("record")
    other = do("record", 1.0, "b")["saved"]
    exception = do("record", 2.0, "c", accept=True, here=True)["saved"]
    assert do("record", 2.0, accept=True)["retired"] == [other]
    assert exception in [golden.id for golden in standing().goldens]


def test_here_admits_a_difference_for_one_environment_alone(do):
    do("record")
    assert do("record", 2.0, "b", accept=True, here=True)["action"] == "accepted"
    assert do("check", 2.0, "b")["verdict"] == do("check")["verdict"] == "identical"
    assert do("record", 2.0, "b")["action"] == "unchanged"
    assert do("check", 2.0, "bc")["verdict"] == "changed"
    assert do("record", 3.0, "b")["action"] == "refused"


def merge(project, ours, theirs):
    project.commit("base")
    project.git("checkout", "-q", "-b", "theirs")
    results = [theirs()]
    project.commit("theirs")
    project.git("checkout", "-q", "main")
    results.append(ours())
    project.commit("ours")
    project.git("merge", "-q", "theirs")
    return results


def test_branches_that_record_the_same_thing_merge_cleanly(do, project):
    one, other = merge(project, lambda: do("record"), lambda: do("record"))
    assert one["saved"] == other["saved"]
    assert len(standing().goldens) == 1 and do("check")["verdict"] == "identical"


def test_merged_baselines_that_disagree_are_an_error_until_accepted(do, project):
    do("record")
    accepted = merge(project, *(lambda f=f: do("record", f, accept=True) for f in (2.0, 3.0)))
    for action in ("check", "record"):
        result = do(action, 2.0)
        assert result["verdict"] == "error"
        assert all(side["saved"] in result["message"] for side in accepted)
    assert do("record", 2.0, accept=True)["action"] == "accepted"
    assert do("check", 2.0)["verdict"] == "identical"


def test_a_golden_from_a_branch_that_missed_the_new_baseline_is_not_used(do, project):
    do("record")
    merge(project, lambda: do("record", 2.0, accept=True), lambda: do("record", 1.0, "b"))
    assert do("check", 2.0, "b")["verdict"] == "identical"
    assert do("check", 1.0, "b")["verdict"] == "changed"


def test_save_stores_a_run_whatever_the_verdict(do, project):
    assert do("check", save=True)["verdict"] == "error"
    do("record")
    data = len(list(project.path.rglob("*.h5")))
    same = do("check", save=True)["saved"]
    assert len(list(project.path.rglob("*.h5"))) == data
    other = finding.find_record(config.load(), do("check", 2.0, save=True)["saved"])
    assert (other.kind, other.verdict, other.measurement.repeats) == ("run", "changed", True)
    assert other.measurement.witness == "cpu" and other.id != same
    assert do("check")["verdict"] == "identical"


def test_forgetting_keeps_the_history_and_allows_a_fresh_start(do, project):
    do("record")
    files = project.files()
    forget.forget(config.load(), "case")
    assert files.items() <= project.files().items()
    assert "no golden" in do("check")["message"]
    assert do("record")["action"] == "created" and do("check")["verdict"] == "identical"


def test_renaming_moves_every_record_with_its_standing(do, project):
    do("record")
    do("record", 2.0, accept=True)
    do("record", 3.0, "b", accept=True, here=True)
    do("check", save=True)
    forget.forget(config.load(), "case", "renamed")
    known = lineage.read(config.load(), "renamed")
    assert sorted(golden.role for golden in known.goldens) == ["baseline", "exception"]
    assert len(list(known.store.records("renamed"))) == 4 and not standing().goldens
    assert not verify.verify(config.load()).problems
    assert reprodb.check((lambda x: x.sin() * 2, X), name="renamed").verdict == "identical"


def test_provenance_is_recorded_but_is_no_part_of_the_environment(do, project):
    project.write("notes.txt", "one")
    commit = project.commit()
    project.write("notes.txt", "two")
    do("record")
    (manifest,) = [json.loads(p.read_text()) for p in project.path.rglob("golden-*.json")]
    assert (manifest["provenance"]["commit"], manifest["provenance"]["dirty"]) == (commit, True)
    assert str(project.path) not in json.dumps(manifest)
    project.commit()
    assert do("check")["environment_changes"] == {}


def test_accepting_rounding_leaves_the_baseline_and_exceptions_alone(do):
    baseline = do("record")["saved"]
    do("record", 2.0, "b", accept=True, here=True)
    assert do("record", 1 + 2e-7, accept=True)["retired"] == []
    assert [record.id for record in standing().baselines] == [baseline]


@pytest.mark.parametrize("here", [False, True])
def test_a_refreshed_baseline_yields_to_what_another_branch_accepted(do, project, here):
    def refresh():
        case = reprodb.Case(lambda x: x.sin() * 1.0, X, rtol=1e-6)
        assert reprodb.record(case, name="case").to_json()["action"] == "updated"

    do("record")
    merge(project, refresh, lambda: do("record", 2.0, "b", accept=True, here=here))
    assert do("check", 2.0, "b")["verdict"] == "identical"
    assert do("check")["verdict"] == ("identical" if here else "changed")


def test_an_exception_outlives_a_new_python(do, monkeypatch):
    do("record")
    do("record", 2.0, "b", accept=True, here=True)
    monkeypatch.setitem(environment._host(), "python", "3.99.0")
    assert do("check", 2.0, "b")["verdict"] == "identical"
    assert do("check", 2.0)["verdict"] == "changed"


def test_a_rename_survives_a_merge_and_can_be_undone(do, project):
    do("record")
    merge(project, lambda: forget.forget(config.load(), "case", "new"), lambda: None)
    forget.forget(config.load(), "new", "case")
    assert do("check")["verdict"] == "identical" and not verify.verify(config.load()).problems


def test_a_new_release_does_not_excuse_another_distribution(project, monkeypatch):
    def case(seed, std):
        return lambda: (torch.sin, std * torch.randn(500, generator=torch.manual_seed(seed)))

    reprodb.record(case(0, 1.0), name="a")
    monkeypatch.setitem(environment._host(), "torch", "2.99.0")
    assert reprodb.check(case(1, 2.0), name="a").verdict == "stale"
    assert reprodb.record(case(1, 1.0), name="a").to_json()["replayed"] == ["input.0"]
    monkeypatch.undo()
    monkeypatch.chdir(project.path)
    assert reprodb.check(case(1, 1.0), name="a").verdict == "stale"


def test_accepting_a_whole_suite_promotes_no_exception_that_moved_by_rounding(do):
    baseline = do("record")["saved"]
    do("record", 2.0, "b", accept=True, here=True)

    def case():
        torch.backends.cudnn.benchmark = True
        return lambda x: x.sin() * (2 + 4e-7), X

    context, job = api.prepare(config.load(), case, "case", None, None)
    job = dataclasses.replace(job, named=False)
    assert record_case(context, job, accept=True).saved.role == "exception"
    assert [record.id for record in standing().baselines] == [baseline]


def test_a_folder_renamed_by_hand_does_not_drop_out_of_the_check(do, project):
    do("record")
    (project.path / "golden/case").rename(project.path / "golden/old")
    assert "move it back" in project.cases("check", code=2)["case"]["message"]
