"""The resume probe on a training case, and which batch the other probes take from one."""

import pytest
import torch
from diagnose.test_training_cases import training
from torch import nn

from reprodb import api, config
from reprodb.probes import prober


def probe(case, *names):
    context, job = api.prepare(config.load(), case, "case", None, None)
    return list(prober.each(context, [job], names, prober.Options()))


def test_the_other_probes_take_the_first_batch(project):
    found = probe(training(), "batch", "accumulate", "gradient")
    assert [finding.exit_code for finding in found] == [0, 0, 0]
    assert found[1].facts["reduction"] == "mean"


class Ramp(nn.Module):
    def __init__(self, buffer):
        super().__init__()
        self.count = 0
        if buffer:
            self.register_buffer("mean", torch.zeros(8), persistent=False)

    def forward(self, x):
        if hasattr(self, "mean"):
            return x - self.mean.lerp_(x.detach().mean(0), 0.1).clone()
        self.count += 1
        return x * self.count


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        (training(nn.Dropout, lambda: nn.BatchNorm1d(8)), set()),
        (training(lambda: Ramp(buffer=True)), {"buffer"}),
        (training(lambda: Ramp(buffer=False)), {"attribute"}),
    ],
)
def test_resume_names_what_was_lost(project, case, lost):
    (found,) = probe(case, "resume")
    assert {each["kind"] for each in found.facts["lost"]} == lost
    assert (found.verdict, found.facts["stop"]) == ("changed" if lost else "identical", 3)
