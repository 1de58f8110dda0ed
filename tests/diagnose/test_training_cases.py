"""A training case's scheduler, batches, accumulation and clipping."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset

import reprodb
from reprodb import api, config
from reprodb.engine.run import running
from reprodb.engine.side import Side
from reprodb.worker.process import spill


def training(*layers, size=8, **keys):
    def case():
        model = nn.Sequential(
            nn.Linear(6, 8), nn.ReLU(), *(make() for make in layers), nn.Linear(8, 3)
        )
        data = TensorDataset(torch.randn(32, 6), torch.randint(3, (32,)))
        return {
            "model": model,
            "batches": DataLoader(data, size),
            "loss": F.cross_entropy,
            "optimizer": lambda parameters: torch.optim.Adam(parameters, lr=0.02),
            "scheduler": lambda optimizer: LambdaLR(optimizer, lambda step: 1 / (1 + step)),
            "steps": 6,
            "clip": 0.1,
            **keys,
        }

    return case


def test_it_trains_as_the_loop_written_out(project):
    case = training(size=4, accumulate=2)
    context, job = api.prepare(config.load(), case, "case", None, None)
    with running(context, Side(job)) as run:
        recorded = run.measured("values").array("values", "param.0.weight")
    torch.manual_seed(0)
    parts = case()
    model, batches = parts["model"], list(parts["batches"]) * 2
    optimizer = parts["optimizer"](model.parameters())
    scheduler = parts["scheduler"](optimizer)
    for step in range(6):
        optimizer.zero_grad()
        for x, y in batches[2 * step : 2 * step + 2]:
            (F.cross_entropy(model(x), y) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    assert recorded.tolist() == model[0].weight.flatten().tolist()


@pytest.mark.parametrize(
    ("keys", "first_step"),
    [
        (
            {
                "scheduler": lambda optimizer: LambdaLR(
                    optimizer, lambda step: 1 / (1 + min(step, 2))
                )
            },
            5,
        ),
        ({"scheduler": lambda optimizer: ReduceLROnPlateau(optimizer)}, 3),
        ({"accumulate": 2}, 1),
        ({"clip": 0.05}, 2),
    ],
)
def test_each_key_is_guarded(versus, keys, first_step):
    found = versus(training(), training(**keys))
    assert (found["verdict"], found["first_step"], found["phase"]) == ("changed", first_step, None)


def test_a_later_batch_is_state_and_objects_are_left_as_they_were(project):
    model, batches = nn.Linear(6, 1), [torch.randn(4, 6) for _ in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = StepLR(optimizer, 2)
    case = reprodb.Case(
        model, loss=torch.sum, batches=batches, optimizer=optimizer, scheduler=scheduler, steps=4
    )
    assert reprodb.record(case, name="own").to_json()["warnings"] == []
    assert reprodb.check(case, name="own").verdict == "identical"
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0.1)
    batches[2] += 1
    assert reprodb.check(case, name="own").to_json()["stale"] == ["input.batch3.0"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"accumulate": 0}, '"accumulate" must be'),
        ({"clip": "1"}, '"clip" must be'),
        ({"batches": []}, '"batches" is empty'),
        ({"batches": [torch.ones(6)]}, "must be (inputs, target)"),
        ({"inputs": torch.ones(6)}, 'in place of "inputs"'),
        ({"scheduler": 3}, '"scheduler" must be'),
        ({"save": print}, 'Give both "save"'),
        ({"steps": 0, "optimizer": None}, "is for a training case"),
    ],
)
def test_a_wrong_key_is_named(project, keys, words):
    assert words in reprodb.record(training(**keys), name="case").to_json()["message"]


def test_a_long_run_is_followed_from_disk_to_the_same_witness(project, monkeypatch):
    def witness():
        context, job = api.prepare(config.load(), training(nn.Dropout), "case", None, None)
        with running(context, Side(job)) as run:
            return run.measured("witness").array("witness", "loss").tolist()

    in_memory, spilled = witness(), []
    append = spill.Shelf._append
    monkeypatch.setattr(spill, "IN_MEMORY", 0)
    monkeypatch.setattr(spill.Shelf, "_append", lambda *args: spilled.append(1) or append(*args))
    assert witness() == in_memory and len(spilled) >= 12


@pytest.mark.parametrize("rate", [0.002, 0.2])
def test_an_optimizer_that_does_nothing_in_bfloat16(versus, rate):
    def idle(parameters):
        return torch.optim.SGD(parameters, lr=rate * (parameters[0].dtype == torch.float64))

    good, bad = (
        training(optimizer=make, clip=None, scheduler=None)
        for make in (lambda parameters: torch.optim.SGD(parameters, lr=rate), idle)
    )
    found = versus(good, bad, dtype="bfloat16")
    assert (found["verdict"], found["cause"]) == ("changed", "precision")
