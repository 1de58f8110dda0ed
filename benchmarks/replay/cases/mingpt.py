"""minGPT, through each of the ways that it has been configured."""

from types import SimpleNamespace
from typing import Any

import torch
from mingpt.model import GPT  # type: ignore[import-not-found]


def with_targets() -> dict[str, Any]:
    sizes = {"block_size": 16, "vocab_size": 50, "n_layer": 2, "n_head": 4, "n_embd": 32}
    dropouts = {"embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1}
    # The key that would choose a preset in place of these sizes has had two names.
    model = GPT(SimpleNamespace(**sizes, **dropouts, name=None, model_type=None))
    tokens, targets = torch.randint(50, (2, 12)), torch.randint(50, (2, 12))
    return {"model": model.eval(), "inputs": (tokens, targets)}
