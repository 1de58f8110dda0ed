"""Random writes to torch's precision switches, with and without a restored stretch among them.

Run by any release of torch. Each sequence gets a forked process, since nothing else is untouched.
It prints what the getters said in both.
"""

from __future__ import annotations

import json
import os
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch

from reprodb.worker.process import switches

SEEDS = 60
FLAGS = ["torch.backends.cudnn.allow_tf32", "torch.backends.cuda.matmul.allow_tf32"]
GETTERS = ["torch.get_float32_matmul_precision()", *FLAGS]
WRITES = [f"torch.set_float32_matmul_precision({v!r})" for v in ("highest", "high", "medium")]
WRITES += [f"{flag} = {on}" for flag in FLAGS for on in (True, False)]
WRITES *= 3  # about as likely as the new style
LAST = []  # which show whether a switch follows its parent
if hasattr(torch.backends, "fp32_precision"):
    for path in (
        "backends backends.cudnn backends.cudnn.conv backends.cudnn.rnn backends.cuda.matmul "
        "backends.mkldnn backends.mkldnn.matmul backends.mkldnn.conv backends.mkldnn.rnn"
    ).split():
        values = ["none", "ieee", "tf32"]
        if "cud" not in path:
            values.append("bf16")
        GETTERS.append(f"torch.{path}.fp32_precision")
        WRITES += [f"torch.{path}.fp32_precision = {value!r}" for value in values]
    WRITES.append("torch.backends.mkldnn.set_flags(True, _fp32_precision='bf16')")
    LAST = [f"torch.backends.fp32_precision = {value!r}" for value in ("ieee", "tf32", "none")]


def answer(getter: str) -> Any:
    try:
        return eval(getter)
    except RuntimeError:
        return "raises"


def play(before: list[str], undone: list[str], later: list[str]) -> dict[str, Any]:
    exec("\n".join(before))
    restored = True
    if undone:
        snapshot = switches.Snapshot()
        exec("\n".join(undone))
        restored = snapshot.restore()
    answers = []
    for line in ["pass", *later, *LAST]:
        exec(line)
        answers.append({getter: answer(getter) for getter in GETTERS})
    return {"restored": restored, "answers": answers}


def forked(function: Callable[..., Any], *arguments: Any) -> Any:
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            with open(writing, "w") as pipe:
                json.dump(function(*arguments), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text)


def trial(seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    before = draw.choices(WRITES, k=draw.randint(0, 3))
    undone = draw.choices(WRITES, k=draw.randint(1, 5))
    later = draw.choices(WRITES, k=draw.randint(0, 2))
    touched = forked(play, before, undone, later)
    return {
        "before": before,
        "undone": undone,
        "later": later,
        "restored": touched["restored"],
        "touched": touched["answers"],
        "untouched": forked(play, before, [], later)["answers"],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps([trial(seed) for seed in range(SEEDS)]))
