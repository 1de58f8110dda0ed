"""The five probes: what they flag, what they let pass, and when they step aside."""

import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

from reprodb import cli
from reprodb.diagnose.probes import PROBES, prober
from reprodb.diagnose.probes.repeat import series_of
from reprodb.engine.context import Job
from reprodb.errors import CaseError
from reprodb.verdict.probes.repeat import cure_rows, judge_differing

EXAMPLES = Path(__file__).parents[2] / "examples" / "questions.py"
QUESTIONS = runpy.run_path(str(EXAMPLES))
PASSING = ("identical", "rounding")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, **more):
    def build():
        model = nn.Sequential(nn.Linear(6, 8), Apply(function), nn.Linear(8, 3))
        return {"model": model, "inputs": torch.randn(4, 5, 6, requires_grad=True), **more}

    return build


def test_a_sound_model_passes_at_every_batch_size(probed):
    found = probed(QUESTIONS["input_gradient"], "batch")
    assert found["verdict"] in PASSING and found["passed"] and found["leak"] is None
    assert [row["size"] for row in found["sizes"]] == [2, 8]


@pytest.mark.parametrize(
    ("function", "phase"),
    [
        (lambda x: x - 1e-3 * x.mean(0), "forward"),
        (lambda x: x.roll(1, 0), "forward"),
        (lambda x: x.transpose(0, 1).reshape(x.shape), "forward"),
        (lambda x: x + (x.mean(0) - x.mean(0).detach()), "backward"),
    ],
)
def test_a_leak_is_changed_and_located(probed, function, phase):
    found = probed(around(function), "batch")
    assert (found["verdict"], found["passed"]) == ("changed", False)
    assert (found["leak"]["module"], found["leak"]["phase"]) == ("1", phase)


def test_batch_norm_that_refuses_a_lone_sample_is_still_caught(probed):
    found = probed(
        lambda: (nn.Sequential(nn.Tanh(), nn.BatchNorm1d(3)), torch.randn(5, 3)), "batch"
    )
    assert (found["verdict"], found["against"], found["leak"]["module"]) == ("changed", 2, "1")


def test_the_batch_may_lie_along_another_dimension(probed):
    def recurrent(**more):
        return lambda: {"model": nn.GRU(4, 6), "inputs": torch.randn(5, 3, 4), **more}

    assert probed(recurrent(), "batch")["verdict"] == "changed"
    for given in (1, {"input.0": 1}):
        assert probed(recurrent(batch_dim=given), "batch")["verdict"] in PASSING
    assert "Did you mean" in probed(recurrent(batch_dim={"input.9": 1}), "batch")["message"]
    with pytest.raises(CaseError, match="batch_dim"):
        probed(recurrent(batch_dim="first"), "batch")


def test_padding_must_be_masked(probed):
    def pad(x):
        return F.pad(x, (0, 0, 0, 3))

    sound = probed(around(torch.tanh, pad=pad), "batch")
    assert sound["verdict"] in PASSING and sound["sizes"][-1]["padded"]
    found = probed(around(lambda x: x.softmax(1), pad=pad), "batch")
    assert found["verdict"] == "changed" and found["message"].startswith("Padding")


@pytest.mark.parametrize("sides", [(3, 0), (2, 1)])
@pytest.mark.parametrize("from_mask", [True, False])
def test_padding_may_come_first(probed, sides, from_mask):
    def case():
        words, places = nn.Embedding(20, 8), nn.Embedding(12, 8)

        def model(tokens, mask):
            counted = mask if from_mask else torch.ones_like(mask)
            x = (words(tokens) + places(counted.cumsum(1))) * mask[..., None]
            return x.cumsum(1), x.sum(1)

        tokens = torch.randint(1, 20, (4, 6))
        inputs = tokens, torch.ones_like(tokens)
        return {"model": model, "inputs": inputs, "pad": lambda *a: [F.pad(t, sides) for t in a]}

    found = probed(case, "batch")
    assert found["passed"] is from_mask and found["sizes"][-1]["padded"]


def test_flipped_predictions_fail_below_the_agreement_asked_for(probed):
    def tied():
        """The classes differ by one rounding, which the batch size decides."""

        def model(x):
            other = x / 3 * 3 if len(x) > 1 else x
            return torch.stack([x, other], -1)

        return model, torch.randn(4, 200)

    found = probed(tied, "batch")
    assert (found["verdict"], found["passed"]) == ("rounding", False)
    assert found["agreement"] < 0.99 and found["sizes"][0]["margin"] < 1e-6
    assert probed(tied, "batch", min_agreement=0.5)["passed"]
    assert not probed(tied, "backend")["passed"]


def test_back_ends_that_only_round_differently_pass(probed):
    found = probed(QUESTIONS["conv1d_classifier"], "backend", min_agreement=0)
    rows = {row["backend"]: row for row in found["backends"]}
    assert found["passed"] and rows["oneDNN off"]["predictions"] == 8 * 54
    assert rows["compile"]["verdict"] == "skipped"
    assert torch.backends.mkldnn.enabled


def test_a_back_end_with_other_results_is_changed(probed):
    found = probed(around(lambda x: x * (1 if torch.backends.mkldnn.enabled else 1.01)), "backend")
    assert found["verdict"] == "changed" and "oneDNN off" in found["message"]


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_sum_and_mean_both_accumulate(probed, reduction):
    def build():
        targets = torch.randn(4, 5, 3)
        return around(torch.tanh, loss=lambda y: F.mse_loss(y, targets, reduction=reduction))()

    found = probed(build, "accumulate")
    assert found["verdict"] in PASSING and found["reduction"] == reduction
    assert found["float64_difference"] < 1e-12


def test_the_default_weighting_accumulates(probed):
    found = probed(around(torch.tanh), "accumulate")
    assert found["verdict"] in PASSING and found["reduction"] == "sum"


def test_a_mean_over_uneven_token_counts_does_not_accumulate(probed):
    found = probed(QUESTIONS["token_mean"], "accumulate")
    assert found["verdict"] == "changed" and found["float64_difference"] > 0.1
    assert sum(found["weights"]) == pytest.approx(1) and "reprodb compare" in found["advice"]
    assert probed(QUESTIONS["token_sum"], "accumulate")["passed"]


@pytest.mark.parametrize("by_tokens", [True, False])
def test_a_model_that_accumulates_by_itself_is_left_to_compare(probed, by_tokens):
    counts = torch.tensor([1, 5, 2, 4])

    def case():
        layer = nn.Linear(3, 4)

        def trainer(x, mask):
            sums = torch.stack(
                [layer(row).square().sum(1) @ m for row, m in zip(x, mask, strict=True)]
            )
            return sums.sum() / mask.sum() if by_tokens else (sums / mask.sum(1)).mean()

        mask = (torch.arange(5) < counts[:, None]).float()
        return {"model": trainer, "inputs": (torch.randn(4, 5, 3), mask), "loss": lambda y: y}

    found = probed(case, "accumulate")
    assert found["verdict"] == "skipped" and "reprodb compare" in found["advice"]
    assert found["weights"] == pytest.approx((counts / 12).tolist() if by_tokens else [0.25] * 4)


def test_no_weights_make_up_for_a_leak(probed):
    found = probed(around(lambda x: x - x.mean(0) / 2, loss=lambda y: y.exp().sum()), "accumulate")
    assert (found["verdict"], found["weights"]) == ("changed", None)


@pytest.mark.parametrize(
    ("build", "name", "words"),
    [
        (around(nn.Dropout()), "batch", "random numbers"),
        (around(torch.tanh, batch_dim=None), "accumulate", "No input has a batch"),
        (around(torch.tanh), "train", "does not train"),
        (lambda: (nn.Tanh(), torch.randn(1, 3)), "batch", "one sample"),
        (lambda: (nn.Tanh(), torch.randn(2, 3)), "accumulate", "requires a gradient"),
        (lambda: (torch.sum, torch.randn(4, 3)), "batch", "No output has a batch"),
        (lambda: (torch.linalg.inv, torch.randn(4, 4)), "batch", "does not run on a part"),
    ],
)
def test_a_probe_that_does_not_apply_says_why(probed, build, name, words):
    found = probed(build, name)
    assert (found["verdict"], found["passed"]) == ("skipped", True) and words in found["message"]


@torch.library.custom_op("reprodb_tests::shuffled_sum", mutates_args=())
def shuffled_sum(x: torch.Tensor) -> torch.Tensor:
    """A race that shows on any machine: rows are added in a new order on every call."""
    order = np.random.default_rng().permutation(len(x))
    rows = x if torch.are_deterministic_algorithms_enabled() else x[order]
    return rows.sum(0)


class Racing(torch.autograd.Function):
    """Its gradient is what rounding leaves of terms that cancel."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        terms = gradient * torch.linspace(0.1, 3, 16).view(-1, 1, 1, 1)
        keep = torch.arange(gradient.shape[-1]) % 2
        return gradient * keep + shuffled_sum(torch.cat([terms, -terms]))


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


def training(function):
    def optimizer(parameters):
        return torch.optim.Adam(parameters, lr=0.05)

    return around(function, loss=lambda y: y.sin().mean(), optimizer=optimizer, steps=8)


def test_training_that_races_names_its_step_and_spread(probed):
    found = probed(training(Racing.apply), "train", runs=3)
    assert found["verdict"] == "rounding" and found["first_step"] >= 2
    assert found["final_loss"]["spread"] > 0


def test_training_that_repeats_is_identical(probed):
    found = probed(training(torch.tanh), "train", runs=2)
    assert (found["verdict"], found["first_step"]) == ("identical", None)
    assert found["final_loss"]["spread"] == 0 and found["final_loss_nudged"]["spread"] < 1e-4


def test_the_command_runs_five_probes_and_sees_other_processes(project):
    project.write(
        "cases.py",
        """
        import torch

        def hashed():
            return lambda x: x * (hash("word") % 1000), torch.ones(2, 3, requires_grad=True)
        """,
    )
    found = project.json("probe", "cases.py", "--runs", 2, code=1, env={"OMP_NUM_THREADS": "1"})
    assert [probe["name"] for probe in found["probes"]] == list(PROBES)[:5]
    repeat = found["probes"][0]
    assert (repeat["verdict"], repeat["distinct"]) == ("changed", 1)
    assert repeat["distinct_across_processes"] == 3
    assert not (project.path / "golden").exists()


def test_the_command_reports_a_leak_and_refuses_bad_options(project):
    project.write("questions.py", EXAMPLES.read_text())
    flags = "questions.py:leaking_norm", "--only", "batch"
    report = project.run("probe", *flags, code=1, env={"OMP_NUM_THREADS": "1"}).stdout
    assert "1 (BatchNorm2d), forward, questions.py:" in report
    assert "either --only or --all" in project.run("probe", *flags, "--all", code=2).stderr
    for share in ("99", "nan", "most"):
        assert "share" in project.run("probe", *flags, "--min-agreement", share, code=2).stderr


@pytest.mark.parametrize("name", PROBES)
def test_each_probe_has_its_judge_and_is_in_the_help_and_the_manual(name):
    assert importlib.import_module(f"reprodb.verdict.probes.{name}").judge
    assert name in cli.COMMANDS["probe"]
    assert PROBES[name].question in CliRunner().invoke(cli.main, ["probe", "--help"]).output
    manual = (EXAMPLES.parents[1] / "docs" / "probes.md").read_text()
    assert re.search(rf"(?m)^\| \[?`{name}`", manual)


@pytest.mark.parametrize("name", ["sign_attack", "gather_training"])
def test_the_racing_examples_repeat_on_one_thread(context, name):
    bench = prober.Prober(
        context, Job(name, "", None, "python", QUESTIONS[name]), prober.Options(2)
    )
    assert series_of(bench).repeats["distinct"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("sign_attack", "repeat"),
        ("input_gradient", "batch"),
        ("conv1d_classifier", "backend"),
        ("token_sum", "accumulate"),
        ("gather_training", "train"),
    ],
)
def test_the_questions_are_rounding_on_cuda(project, case, name):
    project.write("questions.py", EXAMPLES.read_text())
    flags = "--device", "cuda", "--only", name, "--min-agreement", 0
    (found,) = project.json("probe", f"questions.py:{case}", *flags)["probes"]
    assert found["verdict"] in PASSING
    if name == "backend":
        assert {"cuDNN off", "TF32 off"} <= {row["backend"] for row in found["backends"]}


@pytest.mark.parametrize("name", ["batch", "accumulate"])
@pytest.mark.parametrize(("samples", "verdict"), [(3, "skipped"), (5, "changed")])
def test_an_odd_batch_does_not_hide_batch_norm(probed, name, samples, verdict):
    def case():
        model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
        return {"model": model, "inputs": torch.randn(samples, 6), "loss": lambda y: y.exp().sum()}

    assert probed(case, name)["verdict"] == verdict


def test_compiling_that_was_asked_for_and_fails_is_an_error(probed, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", refuse)
    found = probed(lambda: (torch.nn.Linear(4, 4), torch.randn(3, 4)), "backend", compile=True)
    assert (found["verdict"], found["passed"]) == ("error", False)
    assert "no compiler" in found["backends"][-1]["message"]


def test_buffers_that_each_call_advances_are_no_leak(probed):
    def case():
        return nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), torch.randn(4, 64)

    assert {probed(case, name)["verdict"] for name in ("batch", "accumulate")} <= set(PASSING)


def test_outputs_that_cannot_be_split_are_named(probed):
    found = probed(lambda: (lambda x: (x * 2, x.sum(0)), torch.randn(8, 3)), "batch")
    assert found["not_compared"] == ["output.1"] and "output.1" in found["message"]


def test_a_kernel_that_is_wrong_for_batches_does_not_add_up(probed):
    def doubled(x):
        x = x.clone()
        if x.dtype == torch.float32 and len(x) > 1:
            x.register_hook(lambda gradient: 2 * gradient)
        return x

    found = probed(around(doubled), "accumulate")
    assert found["verdict"] == "changed" and "in float64" in found["message"]


def test_accumulate_blames_no_loss_for_targets_that_it_cannot_split(probed):
    def case(loss):
        return lambda: {"model": nn.Linear(6, 8), "inputs": torch.randn(8, 6), "loss": loss}

    targets, weights = torch.randn(8, 8), torch.linspace(1, 2, 8)
    array, flat = targets.numpy().copy(), targets.flatten()
    weighted = case(lambda y: ((y - targets) ** 2 * weights).mean())
    assert probed(weighted, "accumulate")["reduction"] == "mean"
    for held in (lambda: torch.from_numpy(array), lambda: flat.view(-1, 8)):
        found = probed(case(lambda y, held=held: ((y - held()) ** 2).mean()), "accumulate")
        assert found["verdict"] == "skipped" and "cannot be split" in found["message"]


def test_a_race_that_float64_does_not_share_is_no_rounding(probed):
    rows = iter(range(10**6))

    def racy(x):
        return x if x.dtype == torch.float64 else x.index_fill(0, torch.tensor(next(rows) % 4), 0)

    def loss(y):
        return y.square().mean()

    found = probed(around(racy, loss=loss, optimizer=torch.optim.SGD, steps=2), "train")
    assert found["verdict"] == "changed" and "far more than rounding" in found["message"]


def test_a_table_that_grows_on_first_use_is_not_rewound(probed):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 2
            self.register_buffer("table", torch.arange(2.0))

        def forward(self, x):
            if x.shape[1] > self.length:
                self.length, self.table = x.shape[1], torch.arange(float(x.shape[1]))
            return x + self.table

    assert probed(lambda: (Positions(), torch.randn(4, 5)), "batch")["verdict"] == "identical"
