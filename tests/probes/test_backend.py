"""The backend probe: other kernels for the same case."""

import torch

from .models import QUESTIONS, around


def test_back_ends_that_only_round_differently_pass(probed):
    found = probed(QUESTIONS["conv1d_classifier"], "backend", min_agreement=0)
    rows = {row["backend"]: row for row in found["backends"]}
    assert found["passed"] and rows["oneDNN off"]["predictions"] == 8 * 54
    assert rows["compile"]["verdict"] == "skipped"
    assert torch.backends.mkldnn.enabled


def test_a_back_end_with_other_results_is_changed(probed):
    found = probed(around(lambda x: x * (1 if torch.backends.mkldnn.enabled else 1.01)), "backend")
    assert found["verdict"] == "changed" and "oneDNN off" in found["message"]


def test_compiling_that_was_asked_for_and_fails_is_an_error(probed, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", refuse)
    found = probed(lambda: (torch.nn.Linear(4, 4), torch.randn(3, 4)), "backend", compile=True)
    assert (found["verdict"], found["passed"]) == ("error", False)
    assert "no compiler" in found["backends"][-1]["message"]
