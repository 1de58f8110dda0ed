"""The repeat probe: races, and generators that no seed reaches."""

import numpy as np
import pytest
import torch
from torch import nn

from reprodb.engine.side import Job
from reprodb.probes import prober
from reprodb.probes.repeat import series_of
from reprodb.verdict.probes.repeat import cure_rows, judge_differing

from .models import QUESTIONS, Apply, Racing, around, shuffled_sum


def series(context, build, runs=4):
    bench = prober.Prober(context, Job("case", "", None, "python", build), prober.Options(runs))
    found = series_of(bench)
    facts = {**found.repeats, "operator": found.operator, "cures": cure_rows(found)}
    return facts, judge_differing(found).verdict


def test_a_race_is_rounding_with_its_operator_signs_and_cure(context):
    def build():
        return nn.Sequential(Apply(Racing.apply), nn.Tanh()), torch.randn(4, 5, 6).requires_grad_()

    found, verdict = series(context, build)
    assert (verdict, found["distinct"]) == ("rounding", 4)
    assert found["operator"] == {
        "name": "reprodb_tests.shuffled_sum.default",
        "module": "0",
        "phase": "backward",
    }
    assert 0 < found["signs"]["flipped"] <= 60 and found["signs"]["largest"] < 1e-4
    assert found["cures"][0]["name"] == "deterministic" and found["cures"][0]["cures"]


def test_a_race_that_adds_only_the_default_weights_still_shows(context):
    class Spread(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.repeat(300, 1))
        backward = staticmethod(lambda ctx, gradient: shuffled_sum(gradient))

    found, verdict = series(context, lambda: (Spread.apply, torch.randn(20, requires_grad=True)))
    assert verdict == "rounding" and found["distinct"] > 1


def test_an_unseeded_generator_is_not_rounding(context):
    found, verdict = series(context, around(lambda x: x + np.random.default_rng().random()))
    assert verdict == "changed" and not any(cure["cures"] for cure in found["cures"])


@pytest.mark.parametrize("name", ["sign_attack", "gather_training"])
def test_the_racing_examples_repeat_on_one_thread(context, name):
    bench = prober.Prober(
        context, Job(name, "", None, "python", QUESTIONS[name]), prober.Options(2)
    )
    assert series_of(bench).repeats["distinct"] == 1
