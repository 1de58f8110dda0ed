"""The operator audit: faulty kernels are named, and hard inputs are excused."""

import runpy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import torch_release
from torch import nn

from reprodb.engine.side import Job
from reprodb.probes import prober
from reprodb.report import explanation, findings
from reprodb.worker.process import switches

from .models import Apply

FAULTS = {
    "none": lambda y: y,
    "tail": lambda y: y.flatten().index_fill(0, torch.arange(-8, 0), 0).view_as(y),
    "half": lambda y: y.half().to(y.dtype),
    "nan": lambda y: y.index_fill(0, torch.tensor(0), torch.nan),
    "garbage": lambda y: y.index_fill(0, torch.tensor(0), float(np.random.rand() * 1e6)),
    "noise": lambda y: y + torch.rand_like(y),
}


def faulty(y, fault):
    return y if y.dtype == torch.float64 else FAULTS[fault](y)


@torch.library.custom_op("reprodb_tests::double", mutates_args=())
def double(x: torch.Tensor, forward: str, backward: str) -> torch.Tensor:
    return faulty(2 * x, forward)


double.register_autograd(
    lambda ctx, gradient: (double(gradient, ctx.fault, "none"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "fault", inputs[2]),
)


@torch.library.custom_op("reprodb_tests::float32_only", mutates_args=())
def float32_only(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    return x + 1


def between(middle, dtype=torch.float32, **more):
    def case():
        layer = middle if isinstance(middle, nn.Module) else Apply(middle)
        model = nn.Sequential(nn.Linear(12, 64), layer, nn.Linear(64, 3)).to(dtype)
        return {"model": model, "inputs": torch.randn(40, 12).to(dtype), **more}

    return case


def faults(found):
    failing = (each for each in found["least_accurate"] if not each["passed"])
    return [(each["name"], each["module"], each["phase"]) for each in failing]


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        ("tail", torch.bfloat16),
        ("tail", torch.float16),
        ("half", torch.float32),
        ("nan", torch.float32),
        ("garbage", torch.float32),
    ],
)
def test_a_faulty_kernel_is_named_alone_with_its_module(probed, fault, dtype, phase):
    chosen = (fault, "none") if phase == "forward" else ("none", fault)
    found = probed(between(lambda x: double(x, *chosen), dtype), "operators")
    assert found["verdict"] == "changed" and found["least_accurate"][0]["line"]
    assert faults(found) == [("reprodb_tests.double.default", "1", phase)]


def test_a_kernel_that_is_no_operator_is_named_by_its_module(probed):
    found = probed(between(lambda x: faulty(x, "tail"), torch.bfloat16), "operators")
    assert faults(found) == [("Apply.forward", "1", "forward")]


@torch.library.custom_op("reprodb_tests::passes", mutates_args=())
def passes(gradient: torch.Tensor, x: torch.Tensor, fault: str) -> torch.Tensor:
    return faulty(gradient * (x < 6), fault)


def excused_at(distance):
    """Whether an element on a bound excuses lost ones that lie this far from it."""
    x = torch.zeros(2048).index_fill(0, torch.tensor(-8 - distance), 6).bfloat16()
    return lambda: (lambda x: passes(torch.ones_like(x), x, "tail"), x)


def test_a_hard_element_excuses_only_its_neighbours(probed):
    verdicts = [probed(excused_at(distance), "operators")["verdict"] for distance in (248, 249)]
    assert verdicts == ["rounding", "changed"]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.past = []

    def forward(self, x):
        self.past.append(x)
        return torch.cat(self.past, 1)


def test_a_module_that_keeps_a_list_is_left_as_its_own_call_left_it(probed):
    def case():
        cache = Cache()
        return lambda x: cache(x).sum() + cache(2 * x) * torch.ones(2, 8), torch.randn(2, 4)

    found = probed(case, "operators")
    assert (found["verdict"], found["not_audited"]) == ("rounding", {})


def test_explain_does_not_blame_a_fault_in_another_module(explainer):
    def case(narrow):
        def head(x):
            return x.half().float() if narrow else x * 1

        steady = nn.Sequential(nn.Identity())
        steady[0].forward = lambda x: double(x, "half", "none")
        both = nn.ModuleList([steady, Apply(head)])
        return lambda: (lambda x: [part(x) for part in both], torch.randn(40, 12))

    made = explainer(case(False), case(True))
    made.descend()
    assert made.found.operator is None and "Elsewhere, reprodb_tests.double" in made.found.notes[-1]


def test_a_fault_in_every_step_keeps_its_module(probed):
    training = {"loss": torch.sum, "optimizer": torch.optim.Adam, "steps": 8}
    found = probed(between(lambda x: double(x, "half", "none"), **training), "operators")
    assert faults(found) == [("reprodb_tests.double.default", "1", "forward")]


def test_the_optimizer_is_audited(probed):
    class Descent(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(double(parameter.grad, "half", "none"))

    case = between(torch.tanh, loss=lambda y: y.square().mean(), optimizer=Descent, steps=2)
    assert faults(probed(case, "operators")) == [
        ("reprodb_tests.double.default", None, "optimizer")
    ]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.ones(64))

    def forward(self, x):
        self.calls += 1
        self.total += x.detach().square().mean(0)
        return x * self.calls / self.total + torch.finfo(x.dtype).eps * 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "middle",
    [
        lambda: nn.BatchNorm1d(64),  # the gradient of the bias before it is truly zero
        Counting,
        lambda: lambda x: F.layer_norm(x + 3000, (64,)),
        lambda: lambda x: x.masked_fill(x > 1, -torch.inf).softmax(-1),
        lambda: lambda x: (x * 100).exp().clamp(max=1),
        lambda: lambda x: (x * 1e4).round() / 1e4,
        lambda: lambda x: x.clone().mul_(x),
    ],
)
def test_hard_inputs_and_state_are_no_fault(probed, middle, dtype):
    found = probed(lambda: between(middle(), dtype)(), "operators")
    assert found["verdict"] == "rounding"
    assert all("the rounding inside it" in why for why in found["not_audited"].values())


def test_a_formula_that_loses_every_digit_is_listed_and_not_called_accurate(probed):
    case = between(lambda x: F.layer_norm(x + 3000, (64,)), torch.bfloat16)
    assert "% off" in probed(case, "operators")["not_audited"]["Apply.forward"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x.view(1, 1, 2, -1), scale_factor=1.7, mode="bilinear"),
        lambda x: F.ctc_loss(x.view(-1, 2, 8).log_softmax(2), torch.ones(2, 3), [200, 9], [3, 1]),
    ],
)
def test_rounded_positions_and_unwritten_tables_are_no_fault(probed, function):
    found = probed(lambda: (function, torch.randn(3200, requires_grad=True)), "operators")
    assert (found["verdict"], found["not_audited"]) == ("rounding", {})


@pytest.mark.parametrize(
    ("middle", "name", "why"),
    [
        (lambda x: x + float32_only(x.detach()), "float32_only", "does not run in float64"),
        (lambda x: double(x, "noise", "none"), "double", "random numbers"),
        (F.dropout, "bernoulli", "random numbers"),
        (lambda x: x + np.random.rand(), "Apply.forward", "another result at each call"),
    ],
)
def test_what_cannot_be_audited_is_listed(probed, middle, name, why):
    found = probed(between(middle), "operators")
    assert found["passed"]
    assert any(name in key and why in reason for key, reason in found["not_audited"].items())


def test_a_float64_case_is_skipped(probed):
    case = between(torch.tanh, torch.float64, loss=torch.sum)
    assert probed(case, "operators")["verdict"] == "skipped"


def exit_code(script, path, monkeypatch):
    path.write_text(script)
    monkeypatch.setattr(sys, "argv", [str(path)])
    snapshot = switches.Snapshot()  # the script sets torch's switches for its whole process
    try:
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(path), run_name="__main__")
    finally:
        snapshot.restore()
    return ended.value.code


@pytest.mark.parametrize(("fault", "code"), [("tail", 1), ("none", 0)])
def test_the_script_repeats_the_least_accurate_call(context, tmp_path, monkeypatch, fault, code):
    case = between(lambda x: double(x.softmax(1, torch.float32), fault, "none"))
    job, options = Job("case", "", None, "python", case), prober.Options(repro=True)
    (finding,) = prober.probe(context, job, ["operators"], options)
    assert exit_code(finding.repro, tmp_path / "call.py", monkeypatch) == code
    assert finding.facts["least_accurate"][0]["name"] in findings.render(finding)


def test_explain_audits_when_the_goldens_side_cannot_run(explainer, tmp_path, monkeypatch):
    made = explainer(*(between(lambda x, f=f: double(x, f, "none")) for f in ("none", "tail")))
    made.descend(script=True)
    assert made.found.operator.name == "reprodb_tests.double.default"
    report = "\n".join(explanation.render(made.found, "call.py"))
    assert "differs from float64" in report and "run here with" not in report
    assert exit_code(made.found.script, tmp_path / "call.py", monkeypatch) == 1


SGD = """
import torch

def descent():
    model = torch.nn.Linear(16, 40).bfloat16()
    return {
        "model": model,
        "inputs": torch.randn(8, 16).bfloat16(),
        "loss": lambda y: y.square().sum(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.05, fused=True),
        "steps": 2,
    }

def other():
    return torch.sin, torch.ones(2)
"""


def test_repro_needs_the_audit_one_case_and_a_free_name(project):
    project.write("cases.py", SGD)
    for flags, words in (
        (["--repro", "call.py"], "Add --only operators"),
        (["--all", "--repro", "cases.py"], "not a repro script"),
        (["--all", "--repro", "call.py"], "Name one case"),
    ):
        assert words in project.run("probe", "cases.py", *flags, code=2).stderr


@pytest.mark.releases
def test_fused_sgd_is_named_in_a_release_that_has_the_fault(project):
    broken, mended = torch_release("2.5.1"), torch_release("2.14.1")
    project.write("cases.py", SGD)
    command = "probe", "cases.py:descent", "--only", "operators", "--repro", "call.py"
    (found,) = project.json(*command, "--python", broken, code=1)["probes"]
    assert faults(found) == [("aten._fused_sgd_.default", None, "optimizer")]
    assert "_fused_sgd_" in (project.path / found["repro"]).read_text()
    project.run(*command, "--python", mended)


@pytest.mark.gpu
def test_the_audit_and_the_gradient_probe_run_on_cuda(project):
    project.write(
        "cases.py",
        """
        import torch

        def layer():
            return torch.nn.TransformerEncoderLayer(32, 4, 64), torch.randn(5, 2, 32)
        """,
    )
    flags = "--device", "cuda", "--only", "operators", "--only", "gradient"
    found = project.json("probe", "cases.py", *flags)["probes"]
    assert [probe["verdict"] for probe in found] == ["rounding", "rounding"]
