"""The scripts, and the bugs that are planted in them, each with its right answer."""

import contextlib
import pickle
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

LOOPS = Path(__file__).parent / "loops"
NANOGPT = "https://github.com/karpathy/nanoGPT"


class Bug(NamedTuple):
    file: str
    old: str
    new: str
    step: int
    phase: str


def _in_a_loop(file, zero_grad_step=2):
    return {
        "learning rate": Bug(file, "3e-3", "3.1e-3", 1, "schedule"),
        "warm-up off by one": Bug("common.py", "(step + 1) / 4", "step / 4", 1, "schedule"),
        "missing zero_grad": Bug(file, "optimizer.zero_grad()", "pass", zero_grad_step, "backward"),
        "clipping norm": Bug(file, "0.5", "0.05", 1, "backward"),
        "weight decay on norms": Bug("common.py", ": 0.0}", ": 0.1}", 1, "optimizer"),
        "another shuffle": Bug("common.py", "manual_seed(7)", "manual_seed(8)", 1, "data"),
    }


def _in_the_trainer():
    file, made = "with_trainer.py", "trainer = Trainer("
    everything = "Trainer.get_decay_parameter_names = lambda self, m: dict(m.named_parameters())"
    return {
        # Its first step has a learning rate of zero.
        "learning rate": Bug(file, "3e-3", "3.1e-3", 2, "schedule"),
        "warm-up off by one": Bug(file, "warmup_steps=4", "warmup_steps=5", 2, "schedule"),
        "missing zero_grad": Bug(file, made, f"model.zero_grad = int\n{made}", 2, "backward"),
        "clipping norm": Bug(file, "0.5", "0.05", 1, "backward"),
        "weight decay on norms": Bug(file, made, f"{everything}\n{made}", 2, "optimizer"),
        "another shuffle": Bug(file, "data_seed=7", "data_seed=8", 1, "data"),
    }


def _in_nanogpt():
    file, first = "train.py", "X, Y = get_batch('train') # fetch"
    return {
        "learning rate": Bug("config/train_shakespeare_char.py", "1e-3", "1.1e-3", 1, "schedule"),
        "warm-up off by one": Bug(
            file, "(it + 1) / (warmup_iters + 1)", "it / warmup_iters", 1, "schedule"
        ),
        "missing zero_grad": Bug(file, "optimizer.zero_grad(set_to_none=True)", "", 2, "backward"),
        "clipping norm": Bug(file, "grad_clip = 1.0", "grad_clip = 0.5", 1, "backward"),
        "weight decay on norms": Bug(
            "model.py", "'weight_decay': 0.0", "'weight_decay': weight_decay", 1, "optimizer"
        ),
        "another shuffle": Bug(file, first, f"torch.manual_seed(8); {first}", 1, "data"),
    }


_UNSCALE = "    scaler.unscale_(optimizer)\n"
_SMALL_GPT = (
    "config/train_shakespeare_char.py --device=cpu --compile=False --dtype=float32 --eval_iters=20 "
    "--block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 --dropout=0.0"
)
# Each script's command, and its bugs.
SCRIPTS = {
    "plain": ("plain.py", _in_a_loop("plain.py")),
    "two ranks": ("torchrun --nproc-per-node 2 plain.py --workers 0", _in_a_loop("plain.py")),
    "GradScaler": (
        "scaled.py",
        {
            **_in_a_loop("scaled.py"),
            "clipping before unscaling": Bug("scaled.py", _UNSCALE, "", 1, "backward"),
        },
    ),
    "two optimizers": ("adversarial.py", _in_a_loop("adversarial.py", zero_grad_step=3)),
    "Accelerate": ("with_accelerate.py", _in_a_loop("with_accelerate.py")),
    "Lightning": ("with_lightning.py", _in_a_loop("with_lightning.py")),
    "Trainer": ("with_trainer.py", _in_the_trainer()),
    "nanoGPT": (f"train.py {_SMALL_GPT}", _in_nanogpt()),
}


def set_up(name, folder, nanogpt=NANOGPT):
    if name != "nanoGPT":
        shutil.copytree(LOOPS, folder, dirs_exist_ok=True)
        return
    subprocess.run(["git", "clone", "-q", nanogpt, folder], check=True)
    # Its own source stands in for Shakespeare, which would be a download.
    text = np.frombuffer((folder / "model.py").read_bytes(), np.uint8).astype(np.uint16)
    for part in ("train", "val"):
        text.tofile(folder / f"data/shakespeare_char/{part}.bin")
    (folder / "data/shakespeare_char/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 256}))


@contextlib.contextmanager
def planted(bug, folder):
    text = (folder / bug.file).read_text()
    assert bug.old in text, bug
    (folder / bug.file).write_text(text.replace(bug.old, bug.new, 1))
    try:
        yield
    finally:
        (folder / bug.file).write_text(text)
