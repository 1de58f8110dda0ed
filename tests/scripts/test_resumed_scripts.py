"""The resume probe on a script, which is given the command that resumes it."""

SCRIPT = """
import sys
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
scaler = torch.amp.GradScaler("cpu", growth_interval=1)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
data, start = torch.randn(30, 4, 8), 0
if "--forget" in sys.argv:
    saved = torch.load("last.pt")
    for name in parts.keys() - sys.argv:
        parts[name].load_state_dict(saved[name])
    if "generator" not in sys.argv:
        torch.set_rng_state(saved["generator"])
    start = 0 if "data" in sys.argv else saved["step"]
for step in range(start, 30):
    optimizer.zero_grad()
    scaler.scale(model(data[step]).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    if step % 3 == 2:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "generator": torch.get_rng_state(), "step": step + 1}, "last.pt")
"""


def probe(project, forgotten, *options, code=1):
    commands = "--script", "train.py", "--resume", f"train.py --forget {forgotten}"
    return project.json("probe", *commands, *options, code=code)["probes"][0]


def test_it_names_what_the_checkpoint_lost(project, monkeypatch):
    project.write("train.py", SCRIPT)
    whole = probe(project, "nothing", code=0)
    assert (whole["verdict"], whole["stop"], whole["steps"], whole["lost"]) == (
        "identical",
        3,
        4,
        [],
    )
    for forgotten in ("optimizer", "scheduler", "scaler", "generator", "data"):
        assert {lost["kind"] for lost in probe(project, forgotten)["lost"]} == {forgotten}
    assert {"kind": "buffer", "name": "1.running_mean"} in probe(project, "model")["lost"]
    monkeypatch.setenv("PART", "optimizer")
    commands = "--script=train.py", "--resume=train.py --forget $PART"
    assert "Lost: optimizer (Adam's exp_avg" in project.run("probe", *commands, code=1).stdout
    assert list(project.files()) == ["train.py"]


def test_a_script_that_does_not_save_or_cannot_resume(project):
    project.write("train.py", SCRIPT.replace("step % 3 == 2", "step == 20"))
    assert "saved no checkpoint in its first 10" in probe(project, "nothing", code=0)["message"]
    project.edit("train.py", 'load("last.pt")', 'load("other.pt")')
    assert "other.pt" in probe(project, "nothing", "--steps", 25, code=2)["message"]
