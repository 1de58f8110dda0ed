"""nanoGPT, as it is scored in training and as it is sampled from."""

from typing import Any

import torch
from model import GPT, GPTConfig  # type: ignore[import-not-found]


def _gpt(dropout: float) -> Any:
    sizes = {"block_size": 16, "vocab_size": 50, "n_layer": 2, "n_head": 4, "n_embd": 32}
    return GPT(GPTConfig(**sizes, dropout=dropout)).eval()


def with_targets() -> dict[str, Any]:
    return {"model": _gpt(0.0), "inputs": (torch.randint(50, (2, 12)), torch.randint(50, (2, 12)))}


def without_targets() -> dict[str, Any]:
    return {"model": _gpt(0.1), "inputs": (torch.randint(50, (2, 12)),)}
