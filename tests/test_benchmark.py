"""A quick slice of the verdict benchmark: every change that needs no other process."""

import pytest

from benchmarks.verdicts.bugs import BUGS
from benchmarks.verdicts.trials import Bench

HARMLESS = ["math attention", "no oneDNN", "split_linear", "spelled_out_norm", "channels_last"]


@pytest.fixture(scope="module")
def bench():
    with Bench() as running:
        yield running


@pytest.mark.parametrize(
    ("model", "precision"), [("moe", "bfloat16"), ("convnet", "float32"), ("gpt", "float16")]
)
def test_no_false_alarm_and_no_missed_bug(bench, model, precision):
    rows = [row for row in bench.run(model, precision, [*HARMLESS, *BUGS]) if "verdict" in row]
    moved = [row for row in rows if row["verdict"] != "identical"]
    assert sum(row["bug"] for row in moved) >= 8 and sum(not row["bug"] for row in moved) >= 2
    assert [row["change"] for row in moved if row["passed"]["reprodb"] == row["bug"]] == []
