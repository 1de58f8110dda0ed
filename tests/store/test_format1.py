"""Records in the released format 1, which every later version must open, and judge the same."""

import hashlib
import json
import shutil

import pytest
from conftest import REPOSITORY

from reprodb import config
from reprodb.store.folder import Store

FIXTURE = REPOSITORY / "tests/format1"
CASES = ["kinds", "layers", "layers@bfloat16", "seeded", "sketched", "training"]


@pytest.fixture
def released(project):
    shutil.copytree(FIXTURE, project.path, dirs_exist_ok=True)
    return project


def test_the_fixture_has_not_been_recorded_again():
    names = sorted(path.name for path in FIXTURE.glob("golden/[!.]*/**/*.*"))
    assert hashlib.sha256(" ".join(names).encode()).hexdigest()[:16] == "59ec74ab03ca8e3c"


def test_every_record_opens_whole(released):
    released.run("verify")
    store, roles = Store(config.load().golden), set()
    for case in [*CASES, "retired"]:
        for record in store.records(case):
            (path,) = store.folder(case).rglob(f"*-{record.id}-*.json")
            written, loaded = json.loads(path.read_text()), store.load(record)
            assert {key: array.size for key, array in loaded.arrays.items()} == {
                key: count for key, (_, _, count) in written["data"]["arrays"].items()
            }
            assert loaded.environment == written["environment"]
            roles.add(record.role or record.kind)
    assert roles == {"baseline", "follower", "exception", "run"}
    assert released.json("breaks")["problems"] == []


def test_old_goldens_pass_the_same_code_and_fail_other_code(released):
    found = released.cases("check")
    assert list(found) == CASES and all(case["passed"] for case in found.values())
    changed = released.cases("check", code=1, env={"FORMAT1_SCALE": "1.01"})
    assert [case["cause"] for case in changed.values()] == ["math"] * len(CASES)
    explained = released.json("explain", "layers", env={"FORMAT1_SCALE": "1.01"})
    assert explained["first_beyond_tolerance"]["phase"] == "forward"
