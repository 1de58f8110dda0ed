"""The table of settings, and what a new row does to records that were made without it."""

import json

from conftest import REPOSITORY

from reprodb import environments
from reprodb.engine.lineage import Lineage
from reprodb.schema import settings
from reprodb.schema.records import Record


def test_a_switch_that_released_records_lack_says_so():
    manifest = next(REPOSITORY.glob("tests/format1/golden/layers/golden-*.json"))
    recorded = json.loads(manifest.read_text())["environment"]
    for name, row in settings.SWITCHES.items():
        assert name in recorded or (row.added and row.defaults), f"{name} needs added and defaults"


def test_a_new_switch_is_no_change_of_environment(monkeypatch):
    row = settings.attribute("novel", "backends.novel", defaults=(None, True), added=True)
    monkeypatch.setitem(settings.SETTINGS, "novel", row)
    old = {"torch": "2.5.1"}
    assert environments.changes(old, {**old, "novel": True}) == {}
    assert environments.changes({**old, "novel": True}, {**old, "novel": False})
    baseline = Record("case", "a", role="baseline", environment={"torch": "2.1.2"})
    here = Record("case", "b", role="exception", environment=old)
    known = Lineage(None, "case", goldens=[baseline, here], baselines=[baseline])
    assert known.choose({**old, "novel": False})[0] is here
