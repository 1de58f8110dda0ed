"""The search for settings, and the lines it prints."""

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from reprodb.diagnose.explain import torch_settings
from reprodb.diagnose.explain.settings_search import SettingsSearch
from reprodb.schema.settings import at_start
from reprodb.worker.process import environment, switches

NAMES = st.sampled_from("abcdefg")


def machine(needed):
    """Bits that depend on just these switches."""
    return lambda chosen: "golden" if needed <= set(chosen) else repr(sorted(needed & set(chosen)))


@hypothesis_settings(derandomize=True, deadline=None, database=None)
@given(st.sets(NAMES, min_size=1, max_size=3), st.sets(NAMES))
def test_exactly_the_needed_settings_are_found(needed, differing):
    search = SettingsSearch(machine(needed), "golden", "[]")
    found = search.run(dict.fromkeys(sorted(differing), 1), [(name, 1) for name in "abcdefg"])
    assert found == dict.fromkeys(needed, 1)


def test_nothing_is_offered_when_nothing_helps():
    assert SettingsSearch(machine({"z"}), "golden", "[]").run({"a": 1}, [("b", 1)]) is None


def test_a_lucky_run_is_not_a_cure():
    answers = iter(["golden", "other"])
    assert SettingsSearch(lambda chosen: next(answers), "golden", "now").run({"a": 1}, []) is None


def test_each_pasted_line_sets_its_switch():
    here = {**environment.platform_facts(torch.device("cpu")), **environment.settings()}
    offered = [*torch_settings.known(here), *torch_settings.known({**here, "device": "cuda"})]
    assert len(offered) > 10
    for name, value in offered:
        if not at_start(name):
            snapshot = switches.Snapshot()
            try:
                exec("\n".join(torch_settings.python_lines({name: value})), {"torch": torch})
                assert switches.read()[name] == value
            finally:
                snapshot.restore()


@pytest.mark.parametrize("fact", [{"LD_PRELOAD": "x.so"}, {"threads": 10**9}, {"torch": "1"}])
def test_a_golden_cannot_set_just_anything(fact):
    assert torch_settings.differing({"threads": 1, **fact}, {"threads": 1}) == {}


def test_a_goldens_text_stays_text_in_pasted_lines():
    assert torch_settings.shell_lines({"MKL_CBWR": "a; b"}) == ["export MKL_CBWR='a; b'"]
    (line,) = torch_settings.python_lines({"matmul_precision": "')\nimport os"})
    assert "\n" not in line
